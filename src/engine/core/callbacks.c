#include "engine/core/callbacks.h"

#include <stdlib.h>

#include "base/error.h"

static _Thread_local unsigned locks_held;
static _Thread_local ferry_link deferred;

void ferry_callbacks_run(ferry_request *request)
{
    if (request->callback && locks_held) {
        ferry_list_push_back(&deferred, &request->in_run_queue);
        return;
    }
    if (request->callback)
        request->callback(request->callback_context);
    ferry_request_free(request);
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
    ferry_link due;
    ferry_list_init(&due);
    FERRY_LIST_EACH (link, &deferred)
        ferry_list_push_back(&due, link);
    /* Nor may its failure replace the one that the caller is about to return. */
    ferry_error *error = ferry_last_error()->code ? ferry_error_save() : NULL;
    FERRY_LIST_EACH (link, &due)
        ferry_callbacks_run(FERRY_OWNER(link, ferry_request, in_run_queue));
    if (error)
        (void)ferry_error_restore(error, error->code);
    free(error);
}
