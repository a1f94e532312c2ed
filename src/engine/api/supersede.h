/*
 * Two saves in place would mix their bytes: a signal handler's, say, and the one it interrupted.
 * So the earlier one writes no more, as if it had finished just before the later one began.
 */
#ifndef FERRY_ENGINE_API_SUPERSEDE_H
#define FERRY_ENGINE_API_SUPERSEDE_H

#include "os/target.h"

/* Without the lock. Returns once no save of this ferry_engine's can touch the target's file. */
void ferry_supersede(void *engine, ferry_target *target);

#endif
