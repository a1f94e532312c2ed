/* What a caller can do with a request once it is submitted. */
#include "engine/core/request.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/api/group.h"
#include "engine/core/callbacks.h"
#include "engine/core/file.h"
#include "engine/queue/schedule.h"

static void refresh(const ferry_request *request)
{
    if (request && request->group)
        ferry_group_notice_fork((ferry_request *)request);
}

int ferry_request_wait(ferry_request *request, int64_t timeout_ns)
{
    if (!request)
        return ferry_argument_error(-EINVAL, NULL, "request is NULL");
    refresh(request);
    if (request->is_brief && timeout_ns) {
        const ferry_spin_wait spin = ferry_spin_wait_begin(timeout_ns);
        while (!ferry_latch_is_open(&request->done) && ferry_spin_wait_continues(spin)) {
        }
    }
    if (!ferry_latch_wait(&request->done, timeout_ns))
        return ferry_system_error(-ETIMEDOUT, NULL, "the request is still running");
    request->was_awaited = true;
    return request->status < 0 ? ferry_error_restore(request->error, request->status) : 0;
}

bool ferry_request_done(const ferry_request *request)
{
    refresh(request);
    return request && ferry_latch_is_open(&request->done);
}

uint64_t ferry_request_bytes_moved(const ferry_request *request)
{
    if (!request)
        return 0;
    return request->group ? ferry_group_bytes_moved(request) : request->bytes_moved;
}

bool ferry_request_cancel(ferry_request *request)
{
    if (!request)
        return false;
    if (request->group)
        return ferry_group_cancel(request);
    ferry_link finished;
    ferry_list_init(&finished);
    pthread_mutex_lock(&request->engine->lock);
    bool was_running = request->phase != FERRY_FINISHED;
    if (was_running) {
        ferry_schedule_cancel(request, &finished);
        /* Before unlocking: a request does not keep the workers, and they may be gone by then. */
        ferry_schedule_alert_workers(request->engine);
    }
    pthread_mutex_unlock(&request->engine->lock);
    ferry_requests_notify(&finished);
    return was_running && request->status == -ECANCELED;
}

int ferry_request_on_done(ferry_request *request, void (*callback)(void *context), void *context)
{
    if (!request || !callback)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL", request ? "callback" : "request");
    refresh(request);
    pthread_mutex_lock(&request->engine->lock);
    const bool is_finished = request->phase == FERRY_FINISHED;
    const bool is_taken = !is_finished && request->callback;
    if (!is_finished && !is_taken) {
        request->callback = callback;
        request->callback_context = context;
    }
    pthread_mutex_unlock(&request->engine->lock);
    if (is_finished)
        callback(context);
    return is_taken ? ferry_argument_error(-EBUSY, NULL, "the request already has a callback") : 0;
}

void ferry_requests_notify(ferry_link *finished)
{
    FERRY_LIST_EACH (link, finished) {
        ferry_request *request = FERRY_OWNER(link, ferry_request, in_run_queue);
        if (request->has_sleepers)
            ferry_latch_wake(&request->done);
        ferry_callbacks_run(request);
    }
    ferry_list_init(finished);
}

void ferry_request_orphan(ferry_request *request)
{
    free(request->error);
    request->status = ferry_system_error(-ECANCELED, request->file->path,
                                         "the request belongs to the process that forked this one");
    request->error = ferry_error_save();
    request->phase = FERRY_FINISHED;
    ferry_latch_open(&request->done);
    ferry_request_free(request);
}

void ferry_request_free(ferry_request *request)
{
    if (!request || --request->references)
        return;
    ferry_engine *engine = request->engine;
    if (request->group)
        ferry_group_release_parts(request);
    for (size_t i = 0; i < request->region_count; i++)
        free(request->regions[i].strided);
    if (request->spans != &request->only_span)
        free(request->spans);
    free(request->error);
    free(request);
    ferry_engine_unreference(engine);
}
