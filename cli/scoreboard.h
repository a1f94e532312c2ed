/* Memory in which the lanes of all processes keep in step and leave their samples. */
#ifndef CLI_SCOREBOARD_H
#define CLI_SCOREBOARD_H

#include <pthread.h>
#include <stdatomic.h>

#include "pattern.h"
#include "workload.h"

/** Loop 0 is the warm-up; the ones that count are numbered from 1. */
enum { WARM_UP_LOOP = 0 };

/** One lane's one transfer. */
typedef struct sample {
    uint64_t start_ns, end_ns;
    uint64_t cpu_start_ns, cpu_end_ns; /**< On the whole process's clock. */
    uint64_t zero_copy_bytes, staged_bytes, cached_bytes, gds_bytes;
    bool cold;
} sample;

/** What the lanes and the parent share. */
typedef struct scoreboard {
    const workload *work;
    pattern run_pattern;
    pthread_barrier_t files_made; /**< Of the processes. */
    pthread_barrier_t barrier;    /**< Of the lanes, before and after each transfer. */
    atomic_uint transfers_done;   /**< By every lane. Each loop has a write, then a read. */
    sample samples[];
} scoreboard;

/** Returns an exit status, having complained. */
int scoreboard_create(const workload *work, scoreboard **out);
void scoreboard_free(scoreboard *board);

/** Every lane's sample of one transfer, ordered by process and then by directory. */
sample *scoreboard_samples(scoreboard *board, unsigned loop, operation which);

/** From the first start to the last end, on both clocks. */
sample span_of(const sample *samples, size_t count);

#endif
