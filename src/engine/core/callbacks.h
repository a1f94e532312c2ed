/* Making the callbacks of finished requests, which may call the library, so never under a lock. */
#ifndef FERRY_ENGINE_CORE_CALLBACKS_H
#define FERRY_ENGINE_CORE_CALLBACKS_H

#include <pthread.h>

#include "base/list.h"
#include "tensorferry.h"

/* As ferry_request_on_done(), with arguments that are known to be sound. */
int ferry_callback_set(ferry_request *request, void (*callback)(void *context), void *context);

/* Without the lock: wake these requests' waiters, make their callbacks, and drop a reference. */
void ferry_requests_notify(ferry_link *finished);

/*
 * Take and release a lock of the engine's client. The callbacks of requests that this thread
 * finishes in between are made at the release.
 */
void ferry_lock_deferring_callbacks(pthread_mutex_t *lock);
void ferry_unlock_running_callbacks(pthread_mutex_t *lock);

#endif
