/* tensorferry bench: the command line. */
#include "bench_report.h"
#include "commands.h"
#include "complain.h"
#include "engine_flags.h"
#include "flags.h"
#include "measure.h"

/* Together these keep every total of bytes within 64 bits. */
#define MOST_BYTES (UINT64_C(1000) << 40)
enum { MOST_PROCESSES = 1024, MOST_LOOPS = 1000000 };

static const char description[] =
    "Measure how fast tensorferry writes and reads in each DIR. Give one DIR per drive.\n"
    "Writes are timed with their fsync, and reads start from a cold cache. The files\n"
    "have no names, so every DIR is left as it was, however the run ends.\n";

static const flag workload_flags[] = {
    {"size", "SIZE", "bytes per process and loop, over all DIRs (256M)", flag_set_size,
     offsetof(workload, size_bytes), MOST_BYTES},
    {"processes", "N", "processes that start each transfer together (1)", flag_set_count,
     offsetof(workload, processes), MOST_PROCESSES},
    {"loops", "N", "timed loops, after one to warm up (3)", flag_set_count,
     offsetof(workload, loops), MOST_LOOPS},
    {"validate", NULL, "check every byte moved, outside the timing", flag_set_bool,
     offsetof(workload, validate), 0},
    {"unaligned", NULL, "use unaligned memory, which has to be staged", flag_set_bool,
     offsetof(workload, unaligned), 0},
    {"new-files", NULL, "write to empty files rather than overwrite", flag_set_bool,
     offsetof(workload, new_files), 0},
    {"gpu", NULL, "use GPU memory, staged; each process takes its own GPU", flag_set_bool,
     offsetof(workload, gpu), 0},
    {"gds", NULL, "as --gpu, but insist on GPUDirect Storage", flag_set_bool,
     offsetof(workload, gds), 0},
    {0},
};

static const flag output_flags[] = {
    {"json", NULL, "print JSON rather than a table", .set = flag_set_bool},
    {0},
};

int bench_main(int argc, char **argv)
{
    workload work = {.size_bytes = 256 << 20,
                     .processes = 1,
                     .loops = 3,
                     .engine = {.struct_size = sizeof work.engine}};
    bool as_json = false;
    const flag_group groups[] = {
        {"Workload", workload_flags, &work},
        {"Engine (each defaults to auto)", engine_flags, &work.engine},
        {"Output", output_flags, &as_json},
        {0},
    };
    const command_syntax syntax = {"bench", "DIR...", description, groups};

    command_line line;
    int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    if (line.operand_count == 0)
        return complain(STATUS_USAGE, "bench needs a directory: tensorferry bench DIR");
    work.directories = line.operands;
    work.directory_count = line.operand_count;
    work.gpu |= work.gds;

    measurement result;
    status = measure(&work, &result);
    if (status == STATUS_OK && as_json)
        bench_report_json(&work, &result);
    else if (status == STATUS_OK)
        bench_report_table(&work, &result);
    measurement_free(&result);
    return status;
}
