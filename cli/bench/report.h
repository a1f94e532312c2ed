/* The two forms of bench's output, both on stdout. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include "measure/measure.h"

void bench_report_table(const workload *work, const measurement *result);
void bench_report_json(const workload *work, const measurement *result);

#endif
