/* An engine: its options, its workers, and the one lock over all that they share. */
#ifndef FERRY_ENGINE_CORE_ENGINE_H
#define FERRY_ENGINE_CORE_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "backend/backend.h"
#include "base/arithmetic.h"
#include "base/list.h"
#include "tensorferry.h"

enum { FERRY_RUN_QUEUES = 32 };

/* The requests that can run on one drive, oldest first. */
typedef struct ferry_run_queue {
    ferry_link turn; /* In the engine's busy_queues while it has requests. */
    ferry_link requests;
    uint64_t turn_bytes; /* Handed out since the first of them came to the front. */
    dev_t device;
} ferry_run_queue;

/* All that the queue needs of a worker. */
typedef struct ferry_waker {
    struct ferry_waker *next;
    ferry_link in_idle; /* If the worker last found no job, and has room for one. */
    int fd;
} ferry_waker;

struct ferry_engine {
    /* Fixed once created. */
    ferry_engine_options options;

    /* Fixed while it is running. A forked child may be denied what its parent was given. */
    const ferry_backend *backend;
    const ferry_backend *const *_Atomic candidates; /* The last that worked, and slower ones. */
    char fallback_reason[512];

    _Atomic size_t users;      /* The caller and its files. They keep the workers running. */
    _Atomic size_t references; /* The users as one, and requests. They keep the lock valid. */
    ferry_link registration;

    pthread_mutex_t start_lock; /* Taken before lock. */
    _Atomic bool running;       /* False in a forked child until it needs workers. */

    /* Guards the rest, and the parts of files and requests that say so. */
    pthread_mutex_t lock;
    pthread_cond_t file_changed;
    struct ferry_worker *workers;
    unsigned worker_count;
    bool stopping;
    ferry_waker *wakers;
    ferry_link idle_workers;
    ferry_link files;
    ferry_link emptying; /* Saves that are about to write in place, or are being copied there. */
    ferry_link busy_queues;
    ferry_run_queue run_queues[FERRY_RUN_QUEUES];
    unsigned devices_seen;
    ferry_run_queue gds_queue; /* Its jobs block, so they may never fill every worker's queue. */
    unsigned gds_jobs;
    size_t unfinished; /* Requests, of all files. */
    ferry_stats stats;
    _Atomic bool has_gds_reason; /* From then on, the reason does not change. */
    char gds_reason[512];
    _Atomic bool staged_unasked; /* It staged what GPUDirect might have moved, if asked for. */
};

/* With one user, and no options or workers yet. NULL if memory is short. */
ferry_engine *ferry_engine_allocate(void);
void ferry_engine_unreference(ferry_engine *engine);

/* Add it to the process's engines, until its last reference goes. */
void ferry_engine_register(ferry_engine *engine);

/* Take the list of the process's engines, and every lock of each. For fork. */
ferry_link *ferry_engines_lock(void);
void ferry_engines_unlock(void);

/* Each worker's part of the staging memory. */
static inline uint64_t ferry_engine_staging_share(const ferry_engine *engine)
{
    return ferry_align_down(engine->options.staging_bytes / engine->options.threads, FERRY_UNIT);
}

#endif
