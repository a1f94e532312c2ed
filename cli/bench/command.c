/* tensorferry bench: the command line. */
#include "bench/report.h"
#include "common/commands.h"
#include "common/complain.h"
#include "common/flags.h"
#include "measure/ds_flags.h"
#include "measure/measure.h"
#include "measure/workload_flags.h"

static const char description[] =
    "Measure how fast tensorferry writes and reads in each DIR. Give one DIR per drive.\n"
    "Writes are timed with their fsync, and reads start from a cold cache. The files\n"
    "have no names, so every DIR is left as it was, however the run ends.\n";

static const flag amount_flags[] = {
    {"size", "SIZE", "bytes per process and loop, over all DIRs (256M)", flag_set_size,
     offsetof(workload, size_bytes), WORKLOAD_MOST_BYTES},
    {"loops", "N", "timed loops, after one to warm up (3)", flag_set_count,
     offsetof(workload, loops), WORKLOAD_MOST_LOOPS},
    {0},
};

int bench_main(int argc, char **argv)
{
    ds_options given = {.work = {.size_bytes = 256 << 20,
                                 .processes = 1,
                                 .loops = 3,
                                 .warm_up_loops = 1,
                                 .engine = {.struct_size = sizeof given.work.engine}}};
    workload *work = &given.work;
    bool as_json = false;
    const flag_group groups[] = {
        {"Amount", amount_flags, work},
        {"Workload", workload_flags, work},
        {"Engine (each defaults to auto)", engine_flags, &work->engine},
        {"Output", json_flags, &as_json},
        {DS_FLAGS_TITLE, ds_flags, &given},
        {0},
    };
    const command_syntax syntax = {"bench", "DIR...", description, groups};

    command_line line;
    int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    status = ds_options_apply(&given, "bench", &line);
    if (status != STATUS_OK)
        return status;
    if (given.times_warm_up) {
        work->loops += work->warm_up_loops;
        work->warm_up_loops = 0;
    }

    measurement result;
    status = measure(work, &result);
    if (status == STATUS_OK && as_json)
        bench_report_json(work, &result);
    else if (status == STATUS_OK)
        bench_report_table(work, &result);
    measurement_free(&result);
    return status;
}
