/* Memory in which the clients of all processes keep in step and leave their samples. */
#ifndef CLI_MEASURE_SAMPLE_TABLE_H
#define CLI_MEASURE_SAMPLE_TABLE_H

#include <pthread.h>
#include <stdatomic.h>

#include "common/pattern.h"
#include "measure/workload.h"

/** Loop 0 is the warm-up; the ones that count are numbered from 1. */
enum { WARM_UP_LOOP = 0 };

/** One client's one transfer. */
typedef struct sample {
    uint64_t start_ns, end_ns;
    uint64_t cpu_start_ns, cpu_end_ns; /**< On the whole process's clock. */
    uint64_t zero_copy_bytes, staged_bytes, cached_bytes, gds_bytes;
    bool cold;
} sample;

/** What the clients and the parent share. */
typedef struct sample_table {
    const workload *work;
    pattern run_pattern;
    pthread_barrier_t files_made; /**< Of the processes. */
    pthread_barrier_t barrier;    /**< Of the clients, before and after each transfer. */
    atomic_uint transfers_done;   /**< By every client. Each loop has a write, then a read. */
    sample samples[];
} sample_table;

/** NULL, having complained. */
sample_table *sample_table_create(const workload *work);
void sample_table_free(sample_table *table);

/** Every client's sample of one transfer, ordered by process and then by directory. */
sample *samples_of(sample_table *table, unsigned loop, operation which);

/** From the first start to the last end, on both clocks. */
sample span_of(const sample *samples, size_t count);

#endif
