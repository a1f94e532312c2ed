/* Making the callbacks of finished requests, which may call the library, so never under a lock. */
#ifndef FERRY_ENGINE_CORE_CALLBACKS_H
#define FERRY_ENGINE_CORE_CALLBACKS_H

#include "engine/core/request.h"

/* Make a finished request's callback, if it has one, and then drop a reference to it. */
void ferry_callbacks_run(ferry_request *request);

/*
 * Take and release a lock of the engine's client. The callbacks of requests that this thread
 * finishes in between are made at the release.
 */
void ferry_lock_deferring_callbacks(pthread_mutex_t *lock);
void ferry_unlock_running_callbacks(pthread_mutex_t *lock);

#endif
