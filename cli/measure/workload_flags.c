#include "measure/workload_flags.h"

#include <stdio.h>
#include <string.h>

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

static const char *set_knob(const flag *self, void *options, const char *text)
{
    char knob[32];
    snprintf(knob, sizeof knob, "%s", self->name);
    for (char *dash = strchr(knob, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    return ferry_engine_options_set(options, knob, text) < 0 ? ferry_last_error()->reason : NULL;
}

const flag engine_flags[] = {
    {"backend", "NAME", "uring, aio or threads; auto takes the first that works", .set = set_knob},
    {"block-size", "SIZE", "the most bytes in one device request", .set = set_knob},
    {"queue-depth", "N", "device requests that each thread keeps in flight", .set = set_knob},
    {"threads", "N", "the engine's threads", .set = set_knob},
    {"staging-bytes", "SIZE", "memory for data that cannot go straight to the device",
     .set = set_knob},
    {"direct", NULL, "insist on direct I/O; off uses the page cache", .set = set_knob},
    {"single-submit", NULL, "hand the kernel one block per call, not a batch", .set = set_knob},
    {"overlap-events", NULL, "refill the queue as blocks finish (on by default)", .set = set_knob},
    {0},
};
