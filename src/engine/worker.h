/*
 * A worker is a thread with one backend queue and a share of the staging memory. An engine's
 * workers start and stop together. Hold start_lock for that, once the engine is shared.
 */
#ifndef FERRY_ENGINE_WORKER_H
#define FERRY_ENGINE_WORKER_H

#include "engine/core/engine.h"

int ferry_workers_start(ferry_engine *engine);

/* There must be no unfinished request. */
void ferry_workers_stop(ferry_engine *engine);

/* Release what the workers held, in a forked child, where they do not exist. */
void ferry_workers_forget(ferry_engine *engine);

#endif
