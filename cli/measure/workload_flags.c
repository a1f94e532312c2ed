#include "measure/workload_flags.h"

#include "measure/workload.h"

const flag workload_flags[] = {
    {"processes", "N", "processes that start each transfer together (1)", flag_set_count,
     offsetof(workload, processes), WORKLOAD_MOST_PROCESSES},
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
