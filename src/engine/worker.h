/* A worker is a thread with one backend queue and a share of the staging memory. */
#ifndef FERRY_ENGINE_WORKER_H
#define FERRY_ENGINE_WORKER_H

#include "engine/block/job.h"

struct ferry_worker {
    ferry_engine *engine;
    pthread_t thread;
    int wake_fd;
    ferry_latch started;
    int start_status;
    ferry_error *start_error;

    /* Guarded by the engine's lock. */
    ferry_link in_idle; /* In idle_workers if it last found no job, and has room for one. */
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
};

/* Run jobs until the engine stops. */
void ferry_worker_serve(ferry_worker *worker);

#endif
