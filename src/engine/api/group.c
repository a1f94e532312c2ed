#include "engine/api/group.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "engine/queue/schedule.h"

ferry_request *ferry_group_create(ferry_engine *engine, ferry_intent intent, size_t capacity,
                                  ferry_request *source)
{
    ferry_group *group = calloc(1, sizeof *group + capacity * sizeof(ferry_request *));
    ferry_request *request = group ? ferry_request_allocate(engine, intent, 0) : NULL;
    if (!request) {
        free(group);
        return NULL;
    }
    group->process = getpid();
    group->source = source;
    if (source)
        source->references++;
    request->phase = FERRY_MOVING;
    request->group = group;
    return request;
}

void ferry_group_add(ferry_request *request, ferry_request *part)
{
    request->group->parts[request->group->count++] = part;
}

void ferry_group_set_check(ferry_request *request, int (*check)(void *context),
                           void (*release)(void *context), void *context)
{
    request->group->check = check;
    request->group->release = release;
    request->group->context = context;
}

/* These helpers are called with the engine locked. */

static void fail(ferry_request *request, int code)
{
    request->error = ferry_error_save();
    request->status = code;
}

static bool has_running_part(const ferry_group *group)
{
    for (size_t i = 0; i < group->count; i++)
        if (group->parts[i]->phase != FERRY_FINISHED)
            return true;
    return false;
}

/* The group itself or a part, or NULL if nothing has gone wrong so far. */
static const ferry_request *first_failure(const ferry_request *request)
{
    if (request->status)
        return request;
    for (size_t i = 0; i < request->group->count; i++)
        if (request->group->parts[i]->status)
            return request->group->parts[i];
    return NULL;
}

static int lost_value_error(const ferry_request *failed)
{
    const ferry_error *cause = failed->error;
    return ferry_system_error(-EIO, cause ? cause->path : NULL,
                              "the value was lost in storing it: %s",
                              cause ? cause->reason : "the write failed");
}

static void finish_if_ready(ferry_request *request, ferry_link *finished)
{
    if (request->phase == FERRY_FINISHED || has_running_part(request->group))
        return;
    const ferry_request *source = request->group->source;
    const ferry_request *failed = first_failure(request);
    if (failed && failed != request)
        fail(request, ferry_error_restore(failed->error, failed->status));
    else if (!failed && source && (failed = first_failure(source)))
        fail(request, lost_value_error(failed));

    const int verdict =
        !failed && request->group->check ? request->group->check(request->group->context) : 0;
    if (verdict < 0)
        fail(request, verdict);

    request->references++;
    ferry_request_mark_finished(request, finished);
}

static void cancel_parts(const ferry_request *request, ferry_link *finished)
{
    for (size_t i = 0; i < request->group->count; i++)
        if (request->group->parts[i]->phase != FERRY_FINISHED)
            ferry_schedule_cancel(request->group->parts[i], finished);
    ferry_schedule_alert_workers(request->engine);
}

static void settle(ferry_request *request)
{
    ferry_link finished = FERRY_EMPTY_LIST(finished);
    pthread_mutex_lock(&request->engine->lock);
    /* Another worker may be late to say so, and a read must not seem to overtake its write. */
    if (request->group->source)
        finish_if_ready(request->group->source, &finished);
    finish_if_ready(request, &finished);
    pthread_mutex_unlock(&request->engine->lock);
    ferry_requests_notify(&finished);
}

static void on_part_done(void *request)
{
    settle(request);
    ferry_request_free(request);
}

void ferry_group_start(ferry_request *request, int status)
{
    const ferry_group *group = request->group;
    if (status) {
        ferry_link finished = FERRY_EMPTY_LIST(finished);
        pthread_mutex_lock(&request->engine->lock);
        fail(request, status);
        cancel_parts(request, &finished);
        pthread_mutex_unlock(&request->engine->lock);
        ferry_requests_notify(&finished);
    }
    request->references += (unsigned)group->count;
    for (size_t i = 0; i < group->count; i++)
        (void)ferry_callback_set(group->parts[i], on_part_done, request);
    if (!group->count)
        settle(request);
}

uint64_t ferry_group_bytes_moved(const ferry_request *request)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < request->group->count; i++)
        bytes += request->group->parts[i]->bytes_moved;
    return bytes;
}

bool ferry_group_cancel(ferry_request *request)
{
    ferry_link finished = FERRY_EMPTY_LIST(finished);
    pthread_mutex_lock(&request->engine->lock);
    const bool was_running = has_running_part(request->group);
    if (was_running) {
        /* A failure that came first stays the outcome. */
        const ferry_request *failed = first_failure(request);
        cancel_parts(request, &finished);
        failed = failed ? failed : first_failure(request);
        if (failed && failed != request)
            fail(request, ferry_error_restore(failed->error, failed->status));
    }
    pthread_mutex_unlock(&request->engine->lock);
    ferry_requests_notify(&finished);
    return was_running && request->status == -ECANCELED;
}

void ferry_group_notice_fork(ferry_request *request)
{
    if (ferry_latch_is_open(&request->done) || request->group->process == getpid())
        return;
    pthread_mutex_lock(&request->engine->lock);
    request->callback = NULL;
    if (request->group->source)
        request->group->source->callback = NULL;
    pthread_mutex_unlock(&request->engine->lock);
    settle(request);
}
