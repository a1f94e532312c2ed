/* Starting and stopping an engine's workers, all or none. Hold start_lock once it is shared. */
#ifndef FERRY_ENGINE_CREW_H
#define FERRY_ENGINE_CREW_H

#include "engine/core/engine.h"

int ferry_workers_start(ferry_engine *engine);

/* There must be no unfinished request. */
void ferry_workers_stop(ferry_engine *engine);

/* Release what the workers held, in a forked child, where they do not exist. */
void ferry_workers_forget(ferry_engine *engine);

#endif
