/*
 * Threads run one at a time, and the seed chooses the next at every lock and wait. The clock is
 * simulated too. So a seed always takes the same course, and a hang is noticed at once.
 */
#ifndef SIMULATOR_TURNS_H
#define SIMULATOR_TURNS_H

#include <stdint.h>

/* Both are called while the main thread is the only one. */
void turns_start(void);
void turns_end(void);

int64_t turns_now_ns(void);
void turns_sleep(int64_t duration_ns);

/* For a futex system call with these arguments: whether it was a wait or a wake, now done. */
int turns_futex(const long *words, long *result);

#endif
