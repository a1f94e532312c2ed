#include "engine/api/request.h"

#include "base/error.h"
#include "engine/api/group.h"
#include "engine/core/callbacks.h"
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
    ferry_link finished = FERRY_EMPTY_LIST(finished);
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
    return ferry_callback_set(request, callback, context);
}

ferry_request *ferry_request_retain(ferry_request *request)
{
    request->references++;
    return request;
}

bool ferry_request_wait_quietly(ferry_request *request, int64_t timeout_ns)
{
    refresh(request);
    return ferry_latch_wait(&request->done, timeout_ns);
}

bool ferry_request_has_failed(const ferry_request *request)
{
    return request->status;
}

bool ferry_request_needs_report(const ferry_request *request)
{
    return ferry_request_lost_data(request) && !request->was_awaited;
}
