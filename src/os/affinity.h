/* The processors that the library's threads run on. */
#ifndef FERRY_OS_AFFINITY_H
#define FERRY_OS_AFFINITY_H

#include <sched.h>
#include <stdbool.h>

/*
 * Told to bind its threads, OpenMP pins the program's own to one place, often a single core, and
 * new threads would inherit that. If that is what confines this thread, fill in the processors of
 * all places, and return true. OpenMP takes those from the affinity that the program started with,
 * so a taskset or a cpuset still holds, as does any other pinning of this thread.
 */
bool ferry_affinity_before_openmp(cpu_set_t *processors);

#endif
