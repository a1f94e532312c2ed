/*
 * Two saves in place would mix their bytes: a signal handler's, say, and the one it interrupted.
 * So the earlier one writes no more, as if it had finished just before the later one began.
 */
#ifndef FERRY_ENGINE_API_SUPERSEDE_H
#define FERRY_ENGINE_API_SUPERSEDE_H

#include "engine/core/file.h"

/* Without the lock. Waits for this save's turn at its path, and keeps it until the end below. */
void ferry_supersede_begin(ferry_file *file);

/* That, and then returns once no other save of this ferry_file's engine can touch the old file. */
int ferry_supersede(void *file, ferry_target *target, bool looks_again);

/* With the lock, once the file is among the engine's or has ended. It need not have begun. */
void ferry_supersede_end(ferry_file *file);

#endif
