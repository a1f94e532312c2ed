#include "measure.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "complain.h"
#include "crew.h"
#include "lane.h"
#include "progress.h"
#include "room.h"

#define NS_PER_SECOND 1e9
#define BYTES_PER_GIB 1073741824.0

/* Starting an engine once here settles the defaults, and finds options that can't work. */
static int resolve_engine(const workload *work, measurement *result)
{
    ferry_engine *engine = NULL;
    result->engine.struct_size = sizeof result->engine;
    int status = STATUS_OK;
    if (ferry_engine_create(&work->engine, &engine) < 0 ||
        ferry_engine_get_options(engine, &result->engine) < 0) {
        const ferry_error *error = ferry_last_error();
        status = complain(error->kind == FERRY_ERROR_ARGUMENT ? STATUS_USAGE : STATUS_FAILED,
                          "cannot start an engine: %s", error->message);
    } else {
        snprintf(result->backend, sizeof result->backend, "%s", result->engine.backend);
        result->engine.backend = result->backend;
        snprintf(result->fallback_reason, sizeof result->fallback_reason, "%s",
                 ferry_engine_fallback_reason(engine));
    }
    ferry_engine_free(engine);
    return status;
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

/* Unmapping is all the clean-up: destroying a barrier would wait for killed workers. */
static int scoreboard_create(const workload *work, scoreboard **out)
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

static void run_process(void *board, unsigned process)
{
    lanes_run(board, process);
}

static void show_progress(void *context)
{
    scoreboard *board = context;
    unsigned loops = board->work->loops;
    unsigned done = atomic_load(&board->transfers_done);
    unsigned loop = done / OPERATION_COUNT;

    char activity[48];
    if (loop == WARM_UP_LOOP)
        snprintf(activity, sizeof activity, "warming up");
    else if (loop > loops)
        snprintf(activity, sizeof activity, "finishing");
    else
        snprintf(activity, sizeof activity, "loop %u of %u: %s", loop, loops,
                 done % OPERATION_COUNT ? "reading" : "writing");
    progress_show((double)done / ((loops + 1) * OPERATION_COUNT), activity);
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts values. */
static spread spread_of(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return (spread){.min = values[0],
                    .median = (values[(count - 1) / 2] + values[count / 2]) / 2,
                    .max = values[count - 1]};
}

/* From the first start to the last end, on both clocks. */
static sample span_of(const sample *samples, size_t count)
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

static double cpu_seconds_of(const workload *work, const sample *samples)
{
    uint64_t cpu_ns = 0;
    for (size_t process = 0; process < work->processes; process++) {
        sample span = span_of(samples + process * work->directory_count, work->directory_count);
        cpu_ns += span.cpu_end_ns - span.cpu_start_ns;
    }
    return (double)cpu_ns / NS_PER_SECOND;
}

static int summarize(scoreboard *board, operation which, figures *out)
{
    const workload *work = board->work;
    size_t lanes = workload_lanes(work);
    double loop_bytes = (double)work->size_bytes * work->processes;
    out->loop_gb_per_s = calloc(work->loops, sizeof(double));
    double *values = calloc(work->loops * lanes, sizeof(double));
    if (!out->loop_gb_per_s || !values) {
        free(values);
        return complain(STATUS_FAILED, "%s", strerror(ENOMEM));
    }

    double cpu_seconds = 0;
    out->cold = true;
    for (unsigned i = 0; i < work->loops; i++) {
        const sample *samples = scoreboard_samples(board, WARM_UP_LOOP + 1 + i, which);
        sample span = span_of(samples, lanes);
        out->loop_gb_per_s[i] = loop_bytes / (double)(span.end_ns - span.start_ns);
        cpu_seconds += cpu_seconds_of(work, samples);
        for (size_t lane = 0; lane < lanes; lane++) {
            const sample *each = &samples[lane];
            values[i * lanes + lane] = (double)(each->end_ns - each->start_ns) / NS_PER_SECOND;
            out->zero_copy_bytes += each->zero_copy_bytes;
            out->staged_bytes += each->staged_bytes;
            out->cached_bytes += each->cached_bytes;
            out->gds_bytes += each->gds_bytes;
            out->cold &= each->cold;
        }
    }
    out->cpu_seconds_per_gib = cpu_seconds / (loop_bytes * work->loops / BYTES_PER_GIB);
    out->latency_seconds = spread_of(values, work->loops * lanes);
    memcpy(values, out->loop_gb_per_s, work->loops * sizeof(double));
    out->gb_per_s = spread_of(values, work->loops);
    free(values);
    return STATUS_OK;
}

int measure(const workload *work, measurement *result)
{
    *result = (measurement){0};
    int status = resolve_engine(work, result);
    if (status == STATUS_OK)
        status = room_check(work, result->engine.staging_bytes);
    if (status != STATUS_OK)
        return status;

    scoreboard *board = NULL;
    int rc = scoreboard_create(work, &board);
    if (rc != 0)
        return complain(STATUS_FAILED, "cannot share %zu bytes with the workers: %s",
                        scoreboard_bytes(work), strerror(-rc));

    status = crew_run(&(crew_job){.processes = work->processes,
                                  .work = run_process,
                                  .show_progress = show_progress,
                                  .context = board});
    for (operation which = 0; which < OPERATION_COUNT && status == STATUS_OK; which++)
        status = summarize(board, which, &result->operations[which]);
    munmap(board, scoreboard_bytes(work));
    return status;
}

void measurement_free(measurement *result)
{
    for (operation which = 0; which < OPERATION_COUNT; which++)
        free(result->operations[which].loop_gb_per_s);
}
