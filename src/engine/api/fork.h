/* Keeping engines sound across fork, which copies their state but not their threads. */
#ifndef FERRY_ENGINE_API_FORK_H
#define FERRY_ENGINE_API_FORK_H

#include "engine/core/engine.h"

int ferry_fork_prepare_handlers(void);
void ferry_fork_register(ferry_engine *engine);
void ferry_fork_unregister(ferry_engine *engine);

/*
 * Before Linux 6.5, a fork during a direct read can leave the data in the child's copy of a
 * page. Take a mark before such a read, and ask afterwards whether to trust it.
 */
unsigned ferry_fork_mark(void);
bool ferry_fork_may_have_moved_pages(unsigned mark);

/* Set from the kernel's version when the first engine starts. */
extern _Atomic bool ferry_fork_moves_pages;

#endif
