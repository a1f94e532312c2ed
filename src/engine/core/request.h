/* One submitted transfer. It outlives its file and its engine's workers. */
#ifndef FERRY_ENGINE_CORE_REQUEST_H
#define FERRY_ENGINE_CORE_REQUEST_H

#include <errno.h>

#include "engine/core/engine.h"
#include "gpu/fence.h"
#include "os/wait.h"
#include "plan/plan.h"

/* A phase begins when every job of the one before has ended. */
typedef enum ferry_phase {
    FERRY_SIZING, /* See that the GPU is ready and the file long enough, or make it so. */
    FERRY_MOVING,
    FERRY_VALIDATING,
    FERRY_FINISHED
} ferry_phase;

typedef struct ferry_group {
    pid_t process;
    ferry_request *source;
    int (*check)(void *context); /* These three are optional: see ferry_group_set_check(). */
    void (*release)(void *context);
    void *context;
    size_t count;
    ferry_request *parts[];
} ferry_group;

struct ferry_request {
    /* Fixed once submitted. */
    ferry_engine *engine;
    ferry_file *file; /* Valid only until it finishes. */
    ferry_intent intent;
    bool validates;
    uint32_t *checksums;
    bool spans_are_apart;
    bool uses_gpu;
    bool is_brief;       /* Small, and alone: it should be over before a sleeper could be woken. */
    ferry_fence *fences; /* GPU work to follow. Its first job sees that out. */
    uint64_t sequence;
    uint64_t begin, end; /* Of all spans together. */
    uint64_t bytes;
    ferry_span *spans;
    size_t span_count;
    ferry_group *group; /* If set, it only stands for other requests, and has no file. */

    _Atomic unsigned references;
    _Atomic int status; /* The first failure. Set under the lock; jobs look without it. */
    _Atomic bool was_awaited;
    _Atomic uint64_t bytes_moved;
    ferry_latch done;
    ferry_error *error;

    /* Guarded by the engine's lock. */
    ferry_link in_file;
    ferry_link in_run_queue;    /* While it has jobs to hand out; then, until it is notified. */
    ferry_run_queue *run_queue; /* The last that it entered. */
    bool may_use_gds;  /* Its first job, which runs alone, may clear this without the lock. */
    bool missed_cache; /* The submitter found that the page cache lacks some of it. */
    ferry_phase phase;
    ferry_plan plan;
    unsigned jobs;
    bool is_admitted;
    bool is_blocking;
    bool has_sleepers;
    ferry_request *blocker;
    void (*callback)(void *context);
    void *callback_context;

    ferry_span only_span;
    size_t region_count;
    ferry_region regions[];
};

static inline bool ferry_request_writes(const ferry_request *request)
{
    return request->intent != FERRY_READING;
}

/* With one reference, and room for this many regions. NULL if memory is short. */
ferry_request *ferry_request_allocate(ferry_engine *engine, ferry_intent intent, size_t regions);

/* With the engine locked: let waiters see its end, and list it for ferry_requests_notify(). */
void ferry_request_mark_finished(ferry_request *request, ferry_link *finished);

/* Whether it is a write that failed, other than by being cancelled. */
static inline bool ferry_request_lost_data(const ferry_request *request)
{
    return ferry_request_writes(request) && request->status && request->status != -ECANCELED;
}

#endif
