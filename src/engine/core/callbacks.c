#include "engine/core/callbacks.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/core/request.h"

static _Thread_local unsigned locks_held;
static _Thread_local ferry_link deferred;

/* Make its callback, if it has one, and then drop a reference to it. */
static void run(ferry_request *request)
{
    if (request->callback && locks_held) {
        ferry_list_push_back(&deferred, &request->in_run_queue);
        return;
    }
    if (request->callback)
        request->callback(request->callback_context);
    ferry_request_free(request);
}

int ferry_callback_set(ferry_request *request, void (*callback)(void *context), void *context)
{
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
        /* Left if it was cancelled or failed. The driver may block, so not under the lock. */
        ferry_fences_drop(&request->fences);
        if (request->has_sleepers)
            ferry_latch_wake(&request->done);
        run(request);
    }
    ferry_list_init(finished);
}

void ferry_lock_deferring_callbacks(pthread_mutex_t *lock)
{
    pthread_mutex_lock(lock);
    if (locks_held++ == 0)
        ferry_list_init(&deferred);
}

void ferry_unlock_running_callbacks(pthread_mutex_t *lock)
{
    pthread_mutex_unlock(lock);
    if (--locks_held || ferry_list_empty(&deferred))
        return;
    /* A callback may take such a lock again, which starts the thread's list anew. */
    ferry_link due = FERRY_EMPTY_LIST(due);
    FERRY_LIST_EACH (link, &deferred)
        ferry_list_push_back(&due, link);
    /* Nor may its failure replace the one that the caller is about to return. */
    ferry_error *error = ferry_last_error()->code ? ferry_error_save() : NULL;
    FERRY_LIST_EACH (link, &due)
        run(FERRY_OWNER(link, ferry_request, in_run_queue));
    if (error)
        (void)ferry_error_restore(error, error->code);
    free(error);
}
