#include "measure/sample_table.h"

#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "common/complain.h"
#include "measure/children.h"

static size_t sample_table_bytes(const workload *work)
{
    size_t transfers = ((size_t)work->loops + 1) * OPERATION_COUNT;
    return sizeof(sample_table) + transfers * workload_clients(work) * sizeof(sample);
}

sample *samples_of(sample_table *table, unsigned loop, operation which)
{
    return &table
                ->samples[((size_t)loop * OPERATION_COUNT + which) * workload_clients(table->work)];
}

static int init_shared_barrier(pthread_barrier_t *barrier, size_t parties)
{
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    int error = pthread_barrier_init(barrier, &shared, (unsigned)parties);
    pthread_barrierattr_destroy(&shared);
    return -error;
}

sample_table *sample_table_create(const workload *work)
{
    sample_table *table = children_share(sample_table_bytes(work));
    if (!table)
        return NULL;
    table->work = work;
    table->run_pattern = pattern_derive((pattern)time(NULL), (uint64_t)getpid());

    int rc = init_shared_barrier(&table->files_made, work->processes);
    if (rc == 0)
        rc = init_shared_barrier(&table->barrier, workload_clients(work));
    if (rc == 0)
        return table;
    complain(STATUS_FAILED, "cannot make a barrier for the workers: %s", strerror(-rc));
    sample_table_free(table);
    return NULL;
}

/* Unmapping is all the clean-up: destroying a barrier would wait for killed workers. */
void sample_table_free(sample_table *table)
{
    munmap(table, sample_table_bytes(table->work));
}

sample span_of(const sample *samples, size_t count)
{
    sample span = samples[0];
    for (const sample *each = samples + 1; each < samples + count; each++) {
        span.start_ns = ferry_min(span.start_ns, each->start_ns);
        span.end_ns = ferry_max(span.end_ns, each->end_ns);
        span.cpu_start_ns = ferry_min(span.cpu_start_ns, each->cpu_start_ns);
        span.cpu_end_ns = ferry_max(span.cpu_end_ns, each->cpu_end_ns);
    }
    return span;
}
