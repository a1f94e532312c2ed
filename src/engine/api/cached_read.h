/*
 * A small read of cached data is done by the thread that submits it, since waking a worker
 * and being woken takes longer than the copy. It never waits for the device.
 */
#ifndef FERRY_ENGINE_API_CACHED_READ_H
#define FERRY_ENGINE_API_CACHED_READ_H

#include "engine/core/request.h"

/* For a request just added, with the engine locked. Unlocks it meanwhile. */
void ferry_cached_read_try(ferry_request *request, ferry_link *finished);

#endif
