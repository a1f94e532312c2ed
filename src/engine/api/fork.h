/* Keeping engines sound across fork, which copies their state but not their threads. */
#ifndef FERRY_ENGINE_API_FORK_H
#define FERRY_ENGINE_API_FORK_H

int ferry_fork_prepare_handlers(void);

#endif
