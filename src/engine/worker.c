#include "engine/worker.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/pool.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/block/job.h"
#include "engine/queue/schedule.h"
#include "os/process.h"

/*
 * Nothing wakes it when a lock comes free, a GPU catches up or the kernel has room again.
 * While the drive has work there is less hurry, and its completions bring a look anyway.
 */
enum { RETRY_NS = 200000, BUSY_RETRY_NS = 2000000, MAX_REFUSALS = 50000 };

typedef struct ferry_worker {
    ferry_engine *engine;
    pthread_t thread;
    ferry_waker waker;
    ferry_latch started;
    ferry_sticky_error start_error;

    /* Guarded by the engine's lock. */
    ferry_queue *queue; /* NULL after it broke. Locked only to change it, for fork's sake. */
    ferry_queue *pool;  /* Threads for calls that block, from the first. Locked likewise. */

    /* The thread's own. */
    ferry_job_resources resources;
    ferry_job *jobs;
    unsigned job_count; /* In use. */
    ferry_link spare_jobs;
    ferry_link time_waiters;
    ferry_job *staging_waiter;
    ferry_io **ready; /* For the backend to take. */
    unsigned ready_count;
    unsigned refusals;
    unsigned in_flight;
    unsigned in_pool;
    ferry_io **from_pool;      /* Room for all that it can give back at once. */
    uint64_t staged_in_flight; /* Bytes. */
    ferry_io **completed; /* Back from the backend, and not looked at from completed_next on. */
    unsigned completed_next, completed_count;
    ferry_stats new_stats; /* Not yet added to the engine's. */
    uint64_t peak_staging;
    bool has_worked;
    bool should_spin; /* Of a brief request: its end, or the next one. */
} ferry_worker;

static ferry_job *job_of(ferry_io *io)
{
    return FERRY_OWNER(io, ferry_job, io);
}

/* With the engine locked. */
static void publish_stats(ferry_worker *worker, const ferry_job *job)
{
    ferry_stats *stats = &worker->engine->stats, *new_stats = &worker->new_stats;
    stats->device_requests += new_stats->device_requests;
    stats->submit_calls += new_stats->submit_calls;
    stats->overlapped_blocks += new_stats->overlapped_blocks;
    stats->peak_staging_bytes += new_stats->peak_staging_bytes;
    stats->peak_queue_depth = ferry_max(stats->peak_queue_depth, new_stats->peak_queue_depth);
    *new_stats = (ferry_stats){0};
    if (job->phase == FERRY_MOVING && !worker->has_worked) {
        worker->has_worked = true;
        stats->threads_used = ferry_min(stats->threads_used + 1, worker->engine->options.threads);
    }
}

static void retire(ferry_worker *worker, ferry_job *job)
{
    if (job->staging)
        ferry_staging_give_back(&worker->resources.staging, job->staging, job->staging_size);
    ferry_link finished = FERRY_EMPTY_LIST(finished);
    pthread_mutex_lock(&worker->engine->lock);
    publish_stats(worker, job);
    ferry_schedule_return(job, &finished);
    /* Wakes nobody for what this set free: the worker is about to look for jobs itself. */
    if (worker->staging_waiter || worker->engine->options.overlap_events == FERRY_OFF)
        ferry_schedule_unlock(worker->engine);
    else
        pthread_mutex_unlock(&worker->engine->lock);
    ferry_requests_notify(&finished);
    ferry_list_push_front(&worker->spare_jobs, &job->link);
    worker->job_count--;
}

static void block(ferry_io *io)
{
    ferry_job_block(job_of(io));
}

/* Returns false if no thread can be had. */
static bool send_to_pool(ferry_worker *worker, ferry_job *job)
{
    if (!worker->pool) {
        ferry_queue *pool = NULL;
        if (ferry_pool_open("ferry-blocking", block, worker->waker.fd, &pool) < 0)
            return false;
        pthread_mutex_lock(&worker->engine->lock);
        worker->pool = pool;
        pthread_mutex_unlock(&worker->engine->lock);
    }
    worker->in_pool +=
        (unsigned)ferry_threads_backend.submit(worker->pool, &(ferry_io *){&job->io}, 1);
    return true;
}

/* Returns whether the job is a heavy one. */
static bool provide(ferry_worker *worker, ferry_job *job, ferry_job_need need)
{
    while (need == FERRY_NEEDS_RESTART || need == FERRY_NEEDS_THREAD) {
        if (need == FERRY_NEEDS_RESTART) {
            need = ferry_job_start(job);
        } else if (send_to_pool(worker, job)) {
            return false;
        } else {
            ferry_job_block(job);
            need = ferry_job_resume(job);
        }
    }
    const bool is_heavy = ferry_job_is_heavy(job);
    if (worker->resources.staging.bytes_in_use > worker->peak_staging) {
        worker->new_stats.peak_staging_bytes +=
            worker->resources.staging.bytes_in_use - worker->peak_staging;
        worker->peak_staging = worker->resources.staging.bytes_in_use;
    }
    if (need == FERRY_NEEDS_IO)
        worker->ready[worker->ready_count++] = &job->io;
    else if (need == FERRY_NEEDS_STAGING)
        worker->staging_waiter = job;
    else if (need == FERRY_NEEDS_TIME)
        ferry_list_push_back(&worker->time_waiters, &job->link);
    else
        retire(worker, job);
    return is_heavy;
}

static bool start(ferry_worker *worker, ferry_job *job)
{
    return provide(worker, job, ferry_job_start(job));
}

static void retry_waiters(ferry_worker *worker)
{
    /* Each goes to the back if it has to wait again, so stop at the present last. */
    ferry_link *last = worker->time_waiters.previous;
    for (ferry_link *link = &worker->time_waiters; link != last;) {
        link = worker->time_waiters.next;
        ferry_list_remove(link);
        start(worker, FERRY_OWNER(link, ferry_job, link));
    }
    ferry_job *job = worker->staging_waiter;
    worker->staging_waiter = NULL;
    if (job)
        start(worker, job);
}

static bool has_room(const ferry_worker *worker)
{
    return !worker->staging_waiter && worker->job_count < worker->engine->options.queue_depth;
}

typedef enum { FULL, IDLE, PAUSED, STOPPING } take_result;

static take_result take_jobs(ferry_worker *worker)
{
    ferry_engine *engine = worker->engine;
    const bool overlaps = engine->options.overlap_events == FERRY_ON;
    const bool is_busy = worker->in_flight || worker->completed_next < worker->completed_count;
    if (!overlaps && is_busy)
        return FULL;
    for (unsigned taken = 0; has_room(worker); taken++) {
        if (taken == 2 * engine->options.queue_depth) /* Jobs that end at once make no queue. */
            return PAUSED;
        ferry_link *spare = worker->spare_jobs.next;
        ferry_list_remove(spare);
        ferry_job *job = FERRY_OWNER(spare, ferry_job, link);

        pthread_mutex_lock(&engine->lock);
        ferry_list_remove(&worker->waker.in_idle);
        const bool found = ferry_schedule_take(engine, job);
        const bool is_stopping = engine->stopping;
        if (!found && (overlaps || !worker->ready_count))
            ferry_list_push_front(&engine->idle_workers, &worker->waker.in_idle);
        ferry_schedule_unlock(engine);
        if (!found) {
            ferry_list_push_front(&worker->spare_jobs, spare);
            return is_stopping ? STOPPING : IDLE;
        }

        worker->job_count++;
        job->resources = &worker->resources;
        worker->should_spin = job->request->is_brief;
        worker->new_stats.overlapped_blocks += is_busy && job->phase == FERRY_MOVING;
        /* The device gets each copied block at once, rather than after a batch of copies. */
        if (start(worker, job) && overlaps)
            return PAUSED;
    }
    return FULL;
}

/* Give an io a result that did not come from the backend. */
static void complete_with(ferry_worker *worker, ferry_io *io, int result)
{
    const unsigned waiting = worker->completed_count - worker->completed_next;
    memmove(worker->completed, worker->completed + worker->completed_next,
            waiting * sizeof(ferry_io *));
    io->result = result;
    worker->completed[waiting] = io;
    worker->completed_next = 0;
    worker->completed_count = waiting + 1;
}

static void set_queue(ferry_worker *worker, ferry_queue *queue)
{
    pthread_mutex_lock(&worker->engine->lock);
    worker->queue = queue;
    pthread_mutex_unlock(&worker->engine->lock);
}

/* Returns how many the backend took, or the first one's error. */
static int offer(ferry_worker *worker, ferry_io *const *ios, unsigned count)
{
    const ferry_engine *engine = worker->engine;
    if (!worker->queue) {
        ferry_queue *queue = NULL;
        int rc = engine->backend->open(engine->options.queue_depth, worker->waker.fd, &queue);
        if (rc < 0)
            return rc;
        set_queue(worker, queue);
    }
    int taken = engine->backend->submit(worker->queue, ios,
                                        engine->options.single_submit == FERRY_ON ? 1 : count);
    if (taken == 0 || taken == -EAGAIN || taken == -EINTR)
        return worker->in_flight || ++worker->refusals < MAX_REFUSALS ? 0 : -EBUSY;
    worker->refusals = 0;
    return taken;
}

static uint64_t staged_length(const ferry_job *job)
{
    return job->staging ? job->block.length : 0;
}

static void set_in_flight(ferry_worker *worker, ferry_job *job, bool is_in_flight)
{
    if (job->is_in_flight != is_in_flight)
        worker->staged_in_flight += is_in_flight ? staged_length(job) : -staged_length(job);
    job->is_in_flight = is_in_flight;
}

/*
 * A drive may report a whole queue at once. If that held all the staging, the drive would then
 * idle during the copies. So it gets half, and the other half is ready when that comes back.
 */
static unsigned count_sendable(const ferry_worker *worker, unsigned first)
{
    const uint64_t most = ferry_engine_staging_share(worker->engine) / 2;
    uint64_t staged = worker->staged_in_flight;
    unsigned end = first;
    for (; end < worker->ready_count; end++) {
        const uint64_t length = staged_length(job_of(worker->ready[end]));
        if (length && staged && staged + length > most)
            break;
        staged += length;
    }
    return end - first;
}

static void submit_ready(ferry_worker *worker)
{
    unsigned sent = 0;
    for (unsigned count; (count = count_sendable(worker, sent));) {
        int taken = offer(worker, worker->ready + sent, count);
        if (taken == 0)
            break;
        if (taken < 0) {
            complete_with(worker, worker->ready[sent++], taken);
            continue;
        }
        for (int i = 0; i < taken; i++)
            set_in_flight(worker, job_of(worker->ready[sent++]), true);
        worker->in_flight += (unsigned)taken;
        worker->new_stats.device_requests += (unsigned)taken;
        worker->new_stats.submit_calls++;
        worker->new_stats.peak_queue_depth =
            ferry_max(worker->new_stats.peak_queue_depth, worker->in_flight);
    }
    worker->ready_count -= sent;
    memmove(worker->ready, worker->ready + sent, worker->ready_count * sizeof(ferry_io *));
}

/* Fail all that a broken queue held. The next submission opens a new one. */
static void abandon_queue(ferry_worker *worker, int code)
{
    ferry_queue *queue = worker->queue;
    set_queue(worker, NULL);
    worker->engine->backend->close(queue);
    for (unsigned i = 0; i < worker->engine->options.queue_depth; i++)
        if (worker->jobs[i].is_in_flight) {
            set_in_flight(worker, &worker->jobs[i], false);
            complete_with(worker, &worker->jobs[i].io, code);
        }
    worker->in_flight = 0;
}

/* Returns whether anything is known to have happened. */
static bool receive(ferry_worker *worker, int64_t timeout_ns)
{
    if (!worker->in_flight)
        return ferry_wake_fd_wait(worker->waker.fd, timeout_ns);
    worker->completed_next = worker->completed_count = 0;
    int count = worker->engine->backend->reap(worker->queue, worker->completed, timeout_ns);
    if (count < 0) {
        abandon_queue(worker, count);
        return true;
    }
    worker->completed_count = (unsigned)count;
    worker->in_flight -= (unsigned)count;
    for (int i = 0; i < count; i++)
        set_in_flight(worker, job_of(worker->completed[i]), false);
    return count > 0;
}

static void await_events(ferry_worker *worker, int64_t timeout_ns)
{
    if (!worker->should_spin || !timeout_ns) {
        if (timeout_ns || worker->in_flight)
            receive(worker, timeout_ns);
        return;
    }
    /* A backend may clear wake_fd without saying so, so a fruitless spin ends the wait. */
    const ferry_spin_wait spin = ferry_spin_wait_begin(timeout_ns);
    while (!receive(worker, 0))
        if (!(worker->should_spin = ferry_spin_wait_continues(spin)))
            return;
}

/* Stops after a heavy job, so that the queue is refilled between copies. */
static void resume_completed(ferry_worker *worker)
{
    while (worker->completed_next < worker->completed_count) {
        ferry_job *job = job_of(worker->completed[worker->completed_next++]);
        if (provide(worker, job, ferry_job_resume(job)))
            return;
    }
}

static void resume_from_pool(ferry_worker *worker)
{
    const int count =
        worker->in_pool ? ferry_threads_backend.reap(worker->pool, worker->from_pool, 0) : 0;
    worker->in_pool -= (unsigned)count;
    for (int i = 0; i < count; i++) {
        ferry_job *job = job_of(worker->from_pool[i]);
        provide(worker, job, ferry_job_resume(job));
    }
}

/* Run jobs until the engine stops. */
static void serve(ferry_worker *worker)
{
    ferry_list_init(&worker->spare_jobs);
    ferry_list_init(&worker->time_waiters);
    for (unsigned i = 0; i < worker->engine->options.queue_depth; i++)
        ferry_list_push_back(&worker->spare_jobs, &worker->jobs[i].link);

    for (;;) {
        resume_completed(worker);
        resume_from_pool(worker);
        retry_waiters(worker);
        const take_result state = take_jobs(worker);
        if (state == STOPPING)
            return;
        submit_ready(worker);
        if (worker->completed_next < worker->completed_count)
            continue;
        const bool must_poll =
            count_sendable(worker, 0) || !ferry_list_empty(&worker->time_waiters);
        const int64_t retry_ns = worker->in_flight ? BUSY_RETRY_NS : RETRY_NS;
        await_events(worker, state == PAUSED ? 0 : must_poll ? retry_ns : FERRY_FOREVER);
        submit_ready(worker); /* Before any copy, so that the drive does not wait for that. */
    }
}

/* ---- Starting and stopping ---- */

static void *run_worker(void *argument)
{
    ferry_worker *worker = argument;
    const ferry_backend *backend = worker->engine->backend;
    /* io_uring ties a queue to the thread that opens it. */
    int rc = backend->open(worker->engine->options.queue_depth, worker->waker.fd, &worker->queue);
    ferry_sticky_error_keep(&worker->start_error, rc);
    if (ferry_latch_open(&worker->started))
        ferry_latch_wake(&worker->started);
    if (rc == 0)
        serve(worker);
    if (worker->queue)
        backend->close(worker->queue);
    if (worker->pool)
        ferry_threads_backend.close(worker->pool);
    ferry_copier_destroy(&worker->resources.copier);
    return NULL;
}

static void release(ferry_worker *worker)
{
    ferry_staging_destroy(&worker->resources.staging);
    if (worker->waker.fd >= 0)
        close(worker->waker.fd);
    free(worker->jobs);
    free(worker->ready);
    free(worker->completed);
    free(worker->from_pool);
    free(worker->start_error.details);
}

static int allocate_resources(ferry_engine *engine, ferry_worker *worker)
{
    const unsigned depth = engine->options.queue_depth;
    worker->engine = engine;
    ferry_list_init(&worker->waker.in_idle);
    worker->waker.fd = ferry_wake_fd_open();
    if (worker->waker.fd < 0)
        return ferry_errno_error(worker->waker.fd, NULL, "cannot create an eventfd");
    worker->jobs = calloc(depth, sizeof *worker->jobs);
    worker->ready = calloc(depth, sizeof(ferry_io *));
    worker->completed = calloc(depth, sizeof(ferry_io *));
    worker->from_pool = calloc(depth, sizeof(ferry_io *));
    if (!worker->jobs || !worker->ready || !worker->completed || !worker->from_pool)
        return ferry_no_memory();
    ferry_job_resources *resources = &worker->resources;
    resources->copier.staging_size = ferry_engine_staging_share(engine);
    int rc = ferry_staging_init(&resources->staging, resources->copier.staging_size);
    resources->copier.staging = resources->staging.memory;
    return rc;
}

static int start_one(ferry_engine *engine, ferry_worker *worker)
{
    int rc = allocate_resources(engine, worker);
    if (rc < 0)
        goto release_worker;
    rc = ferry_thread_start(&worker->thread, "ferry-worker", run_worker, worker);
    if (rc < 0) {
        rc = ferry_errno_error(rc, NULL, "cannot start a thread");
        goto release_worker;
    }
    ferry_latch_wait(&worker->started, FERRY_FOREVER);
    rc = ferry_sticky_error_report(&worker->start_error);
    if (rc == 0) {
        worker->waker.next = engine->wakers;
        engine->wakers = &worker->waker;
        return 0;
    }
    pthread_join(worker->thread, NULL);

release_worker:
    release(worker);
    return rc;
}

int ferry_workers_start(ferry_engine *engine)
{
    engine->workers = calloc(engine->options.threads, sizeof *engine->workers);
    if (!engine->workers)
        return ferry_no_memory();
    while (engine->worker_count < engine->options.threads) {
        int rc = start_one(engine, &engine->workers[engine->worker_count]);
        if (rc < 0) {
            ferry_workers_stop(engine);
            return rc;
        }
        engine->worker_count++;
    }
    engine->running = true;
    return 0;
}

static void release_all(ferry_engine *engine)
{
    for (unsigned i = 0; i < engine->worker_count; i++)
        release(&engine->workers[i]);
    free(engine->workers);
    engine->workers = NULL;
    engine->wakers = NULL;
    engine->worker_count = 0;
    engine->stopping = false;
    engine->running = false;
    ferry_list_init(&engine->idle_workers);
}

void ferry_workers_stop(ferry_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    pthread_mutex_unlock(&engine->lock);
    for (unsigned i = 0; i < engine->worker_count; i++)
        ferry_wake_fd_signal(engine->workers[i].waker.fd);
    for (unsigned i = 0; i < engine->worker_count; i++)
        pthread_join(engine->workers[i].thread, NULL);
    release_all(engine);
}

void ferry_workers_forget(ferry_engine *engine)
{
    for (unsigned i = 0; i < engine->worker_count; i++) {
        ferry_worker *worker = &engine->workers[i];
        if (worker->queue)
            engine->backend->forget(worker->queue);
        if (worker->pool)
            ferry_threads_backend.forget(worker->pool);
        ferry_staging_forget(&worker->resources.staging);
    }
    release_all(engine);
}
