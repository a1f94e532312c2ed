#include "engine/crew.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "engine/worker.h"
#include "os/process.h"

static void *run_worker(void *argument)
{
    ferry_worker *worker = argument;
    const ferry_backend *backend = worker->engine->backend;
    /* io_uring ties a queue to the thread that opens it. */
    int rc = backend->open(worker->engine->options.queue_depth, worker->wake_fd, &worker->queue);
    worker->start_status = rc;
    worker->start_error = rc < 0 ? ferry_error_save() : NULL;
    if (ferry_latch_open(&worker->started))
        ferry_latch_wake(&worker->started);
    if (rc == 0)
        ferry_worker_serve(worker);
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
    if (worker->wake_fd >= 0)
        close(worker->wake_fd);
    free(worker->jobs);
    free(worker->ready);
    free(worker->completed);
    free(worker->from_pool);
    free(worker->start_error);
}

static int allocate_resources(ferry_engine *engine, ferry_worker *worker)
{
    const unsigned depth = engine->options.queue_depth;
    worker->engine = engine;
    ferry_list_init(&worker->in_idle);
    worker->wake_fd = ferry_wake_fd_open();
    if (worker->wake_fd < 0)
        return ferry_errno_error(worker->wake_fd, NULL, "cannot create an eventfd");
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
    if (worker->start_status == 0)
        return 0;
    pthread_join(worker->thread, NULL);
    rc = ferry_error_restore(worker->start_error, worker->start_status);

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
        ferry_wake_fd_signal(engine->workers[i].wake_fd);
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
