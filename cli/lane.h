/*
 * The worker's side of a measurement.
 *
 * A lane is one process's work in one directory, with its own thread, engine, file and
 * memory, so that no drive waits for another's queue or fsync. All lanes move in step.
 */
#ifndef CLI_LANE_H
#define CLI_LANE_H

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

size_t scoreboard_bytes(const workload *work);

/** Every lane's sample of one transfer, ordered by process and then by directory. */
sample *scoreboard_samples(scoreboard *board, unsigned loop, operation which);

/** In a crew's worker: run all of one process's lanes to the end. */
void lanes_run(scoreboard *board, unsigned process);

#endif
