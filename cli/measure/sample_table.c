#include "measure/sample_table.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "common/complain.h"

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

static int map_table(const workload *work, sample_table **out)
{
    sample_table *table = mmap(NULL, sample_table_bytes(work), PROT_READ | PROT_WRITE,
                               MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (table == MAP_FAILED)
        return -ENOMEM;
    table->work = work;
    table->run_pattern = pattern_derive((pattern)time(NULL), (uint64_t)getpid());

    int rc = init_shared_barrier(&table->files_made, work->processes);
    if (rc == 0)
        rc = init_shared_barrier(&table->barrier, workload_clients(work));
    if (rc < 0)
        munmap(table, sample_table_bytes(work));
    else
        *out = table;
    return rc;
}

int sample_table_create(const workload *work, sample_table **out)
{
    int rc = map_table(work, out);
    if (rc == 0)
        return STATUS_OK;
    complain(STATUS_FAILED, "cannot share %zu bytes with the workers: %s", sample_table_bytes(work),
             strerror(-rc));
    return STATUS_FAILED;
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
        if (each->start_ns < span.start_ns)
            span.start_ns = each->start_ns;
        if (each->end_ns > span.end_ns)
            span.end_ns = each->end_ns;
        if (each->cpu_start_ns < span.cpu_start_ns)
            span.cpu_start_ns = each->cpu_start_ns;
        if (each->cpu_end_ns > span.cpu_end_ns)
            span.cpu_end_ns = each->cpu_end_ns;
    }
    return span;
}
