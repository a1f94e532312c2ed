#include "scoreboard.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "complain.h"

static size_t scoreboard_bytes(const workload *work)
{
    size_t transfers = ((size_t)work->loops + 1) * OPERATION_COUNT;
    return sizeof(scoreboard) + transfers * workload_lanes(work) * sizeof(sample);
}

sample *scoreboard_samples(scoreboard *board, unsigned loop, operation which)
{
    return &board->samples[((size_t)loop * OPERATION_COUNT + which) * workload_lanes(board->work)];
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

static int map_board(const workload *work, scoreboard **out)
{
    scoreboard *board = mmap(NULL, scoreboard_bytes(work), PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return -ENOMEM;
    board->work = work;
    board->run_pattern = pattern_derive((pattern)time(NULL), (uint64_t)getpid());

    int rc = init_shared_barrier(&board->files_made, work->processes);
    if (rc == 0)
        rc = init_shared_barrier(&board->barrier, workload_lanes(work));
    if (rc < 0)
        munmap(board, scoreboard_bytes(work));
    else
        *out = board;
    return rc;
}

int scoreboard_create(const workload *work, scoreboard **out)
{
    int rc = map_board(work, out);
    if (rc == 0)
        return STATUS_OK;
    complain(STATUS_FAILED, "cannot share %zu bytes with the workers: %s", scoreboard_bytes(work),
             strerror(-rc));
    return STATUS_FAILED;
}

/* Unmapping is all the clean-up: destroying a barrier would wait for killed workers. */
void scoreboard_free(scoreboard *board)
{
    munmap(board, scoreboard_bytes(board->work));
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
