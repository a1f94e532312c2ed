#include "engine/queue/schedule.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/queue/order.h"

#define SMALLEST_SPLIT FERRY_MIB
/* A large request goes to the back after this much, so that a save does not starve a swap. */
#define TURN_BYTES (32 * FERRY_MIB)

static void reset_queue(ferry_run_queue *queue)
{
    ferry_list_init(&queue->turn);
    ferry_list_init(&queue->requests);
}

void ferry_schedule_reset(ferry_engine *engine)
{
    ferry_list_init(&engine->idle_workers);
    ferry_list_init(&engine->busy_queues);
    engine->unfinished = 0;
    engine->gds_jobs = 0;
    reset_queue(&engine->gds_queue);
    for (unsigned i = 0; i < FERRY_RUN_QUEUES; i++)
        reset_queue(&engine->run_queues[i]);
}

ferry_run_queue *ferry_schedule_run_queue(ferry_engine *engine, dev_t device)
{
    for (unsigned i = 0; i < ferry_min(engine->devices_seen, FERRY_RUN_QUEUES); i++)
        if (engine->run_queues[i].device == device)
            return &engine->run_queues[i];
    /* With more drives than run_queues, some share one. */
    ferry_run_queue *queue = &engine->run_queues[engine->devices_seen++ % FERRY_RUN_QUEUES];
    queue->device = device;
    return queue;
}

/* An eighth of the room for jobs is kept from GPUDirect. */
static bool is_full(const ferry_engine *engine, const ferry_run_queue *queue)
{
    if (queue != &engine->gds_queue)
        return false;
    const unsigned room = engine->options.threads * engine->options.queue_depth;
    return engine->gds_jobs >= ferry_max(room * 7 / 8, 1);
}

static void queue_for_turn(ferry_engine *engine, ferry_run_queue *queue)
{
    if (ferry_list_empty(&queue->turn) && !ferry_list_empty(&queue->requests) &&
        !is_full(engine, queue))
        ferry_list_push_back(&engine->busy_queues, &queue->turn);
}

static void enqueue(ferry_request *request, bool goes_first)
{
    ferry_run_queue *queue = request->run_queue;
    ferry_list_push_front(goes_first ? &queue->requests : queue->requests.previous,
                          &request->in_run_queue);
    queue_for_turn(request->engine, queue);
}

static void enter_phase(ferry_request *request, ferry_phase phase, bool goes_first)
{
    ferry_geometry geometry = request->file->geometry;
    ferry_intent intent = request->intent;
    if (phase == FERRY_VALIDATING) {
        geometry.reachable = 0;
        intent = FERRY_READING;
    }
    /* A middling request still gets enough blocks for its copies to overlap the device. */
    const uint64_t eighth = ferry_align_up(request->bytes / 8, SMALLEST_SPLIT);
    geometry.staged_size = ferry_min(geometry.staged_size, ferry_max(eighth, SMALLEST_SPLIT));
    request->phase = phase;
    ferry_plan_start(&request->plan, &geometry, intent, request->spans, request->span_count);

    const bool may_block = request->may_use_gds && phase != FERRY_VALIDATING;
    request->run_queue = may_block ? &request->engine->gds_queue : request->file->run_queue;
    enqueue(request, goes_first);
}

static void dequeue(ferry_request *request)
{
    ferry_run_queue *queue = request->run_queue;
    if (queue->requests.next == &request->in_run_queue)
        queue->turn_bytes = 0;
    ferry_list_remove(&request->in_run_queue);
    if (ferry_list_empty(&queue->requests))
        ferry_list_remove(&queue->turn);
}

static void start(ferry_request *request)
{
    const ferry_file *file = request->file;
    /* Others may shrink a shared file, so a write to one always looks. */
    const bool fits = ferry_request_writes(request)
                          ? file->is_private && request->end <= file->allocated
                          : request->end <= file->known_size;
    enter_phase(request, fits && !request->uses_gpu ? FERRY_MOVING : FERRY_SIZING, false);
}

static void finish(ferry_request *request, ferry_link *finished)
{
    ferry_file *file = request->file;
    if (request->status == 0 && request->end > file->known_size)
        file->known_size = request->end;

    ferry_order_remove(request, start);
    if (ferry_request_lost_data(request)) {
        request->references++;
        ferry_list_push_back(&file->unreported, &request->in_file);
    }
    request->engine->unfinished--;
    ferry_request_mark_finished(request, finished);
}

/* Its details are this thread's latest error. */
static void fail(ferry_request *request, int code)
{
    request->error = ferry_error_save();
    request->status = code;
    dequeue(request);
    if (request->file->is_private && ferry_request_writes(request))
        ferry_sticky_error_keep(&request->file->sticky_error, code);
}

void ferry_schedule_add(ferry_request *request, ferry_link *finished)
{
    request->run_queue = request->file->run_queue;
    if (request->span_count) {
        request->engine->unfinished++;
        ferry_order_add(request, start);
    } else {
        ferry_request_mark_finished(request, finished);
    }
}

void ferry_schedule_cancel(ferry_request *request, ferry_link *finished)
{
    if (request->status)
        return;
    fail(request, ferry_system_error(-ECANCELED, request->file->path, "the %s was cancelled",
                                     ferry_request_writes(request) ? "write" : "read"));
    if (!request->jobs)
        finish(request, finished);
}

bool ferry_schedule_take(ferry_engine *engine, ferry_job *job)
{
    if (ferry_list_empty(&engine->busy_queues))
        return false;
    ferry_run_queue *queue = FERRY_OWNER(engine->busy_queues.next, ferry_run_queue, turn);
    ferry_list_remove(&queue->turn);
    engine->gds_jobs += queue == &engine->gds_queue;
    queue_for_turn(engine, queue);

    ferry_request *request = FERRY_OWNER(queue->requests.next, ferry_request, in_run_queue);
    *job = (ferry_job){.request = request, .phase = request->phase};
    request->jobs++;
    if (request->phase != FERRY_SIZING)
        job->block = ferry_plan_next(&request->plan);
    const ferry_file *file = request->file;
    if (file->is_in_order &&
        file->sticky_error.code) { /* So that it ends at the failure, with no gap. */
        fail(request, ferry_sticky_error_report(&file->sticky_error));
    } else if (request->phase == FERRY_SIZING || file->is_in_order ||
               ferry_plan_is_finished(&request->plan)) {
        dequeue(request);
    } else if ((queue->turn_bytes += job->block.length) >= TURN_BYTES) {
        queue->turn_bytes = 0;
        ferry_list_move_to_back(&queue->requests, &request->in_run_queue);
    }
    return true;
}

void ferry_schedule_take_whole(ferry_request *request, ferry_job *job)
{
    const ferry_block whole = {FERRY_ZERO_COPY, request->begin, request->bytes,     request->begin,
                               request->end,    request->spans, request->span_count};
    *job = (ferry_job){.request = request, .phase = request->phase, .block = whole};
    request->jobs++;
    dequeue(request);
}

void ferry_schedule_put_back(ferry_request *request, ferry_link *finished)
{
    request->jobs--;
    if (request->status)
        finish(request, finished);
    else
        enter_phase(request, FERRY_MOVING, false);
}

static void count(ferry_stats *stats, const ferry_job *job)
{
    stats->retries += job->retries;
    if (job->status || job->phase != FERRY_MOVING)
        return;
    uint64_t bytes = 0;
    for (size_t i = 0; i < job->block.span_count; i++) {
        ferry_span piece = ferry_block_piece(&job->block, i);
        bytes += piece.end - piece.begin;
    }
    job->request->bytes_moved += bytes;
    *(ferry_request_writes(job->request) ? &stats->written_bytes : &stats->read_bytes) += bytes;
    if (job->is_cached)
        stats->cached_bytes += bytes;
    else if (job->staging)
        stats->staged_bytes += bytes;
    else if (ferry_region_is_on_gpu(job->block.spans->region))
        stats->gds_bytes += bytes;
    else
        stats->zero_copy_bytes += bytes;
}

void ferry_schedule_return(ferry_job *job, ferry_link *finished)
{
    ferry_request *request = job->request;
    ferry_engine *engine = request->engine;
    count(&engine->stats, job);
    if (request->run_queue == &engine->gds_queue) {
        engine->gds_jobs--;
        queue_for_turn(engine, request->run_queue);
    }
    if (job->status && !request->status)
        fail(request, job->status);
    if (--request->jobs || !ferry_list_empty(&request->in_run_queue))
        return;
    if (!request->status && request->phase == FERRY_SIZING)
        enter_phase(request, FERRY_MOVING, true);
    else if (!request->status && request->file->is_in_order &&
             !ferry_plan_is_finished(&request->plan))
        enqueue(request, false); /* Such a file gives one block at a time. */
    else if (!request->status && request->phase == FERRY_MOVING && request->validates)
        enter_phase(request, FERRY_VALIDATING, true);
    else
        finish(request, finished);
}

void ferry_schedule_unlock(ferry_engine *engine)
{
    int wake_fd = -1;
    if (!ferry_list_empty(&engine->busy_queues) && !ferry_list_empty(&engine->idle_workers)) {
        ferry_waker *waker = FERRY_OWNER(engine->idle_workers.next, ferry_waker, in_idle);
        ferry_list_remove(&waker->in_idle);
        wake_fd = waker->fd;
    }
    pthread_mutex_unlock(&engine->lock);
    if (wake_fd >= 0)
        ferry_wake_fd_signal(wake_fd);
}

void ferry_schedule_alert_workers(ferry_engine *engine)
{
    for (ferry_waker *each = engine->running ? engine->wakers : NULL; each; each = each->next)
        ferry_wake_fd_signal(each->fd);
}
