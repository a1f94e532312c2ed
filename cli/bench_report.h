/* The two forms of bench's output, both on stdout. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include "json.h"
#include "measure.h"

void bench_report_table(const workload *work, const measurement *result);
void bench_report_json(const workload *work, const measurement *result);

/** The "workload" member, which tune's JSON has too. */
void bench_write_workload(json_writer *json, const workload *work);

#endif
