/* One submitted transfer. It outlives its file and its engine's workers. */
#ifndef FERRY_ENGINE_CORE_REQUEST_H
#define FERRY_ENGINE_CORE_REQUEST_H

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

typedef struct ferry_group ferry_group;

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
    bool may_use_gds; /* Its first job, which runs alone, may clear this without the lock. */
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

/*
 * As ferry_read_many() and ferry_write_many(). FERRY_WRITING_PADDED is for a caller that owns
 * the rest of every unit that it touches.
 */
int ferry_submit(ferry_file *file, ferry_intent intent, const ferry_segment *segments, size_t count,
                 const ferry_transfer_options *options, ferry_request **request);

/* Without the lock: make the callbacks of finished requests, and drop the engine's references. */
void ferry_requests_notify(ferry_link *finished);

/* End a request in a forked child, where nothing is running it. */
void ferry_request_orphan(ferry_request *request);

#endif
