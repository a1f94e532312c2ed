/* Ways for a thread to sleep and be woken. A negative time-out means no limit. */
#ifndef FERRY_OS_WAIT_H
#define FERRY_OS_WAIT_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* Fills storage with a time on the monotonic clock and returns it, or NULL for no limit. */
const struct timespec *ferry_deadline(int64_t timeout_ns, struct timespec *storage);

int64_t ferry_now_ns(void);

/* A bell is an eventfd: it can be waited for together with I/O. Returns it, or -errno. */
int ferry_bell_open(void);
void ferry_bell_ring(int bell);
void ferry_bell_silence(int bell);
/* Waits until the bell rings or the time is up, and leaves it silent. Returns whether it rang. */
bool ferry_bell_wait(int bell, int64_t timeout_ns);

/* A latch opens once. It needs no set-up beyond zeroing, and no repair after fork. */
typedef struct ferry_latch {
    _Atomic uint32_t state;
} ferry_latch;

/* Returns whether anyone is asleep on it: if so, follow with ferry_latch_wake(). */
bool ferry_latch_open(ferry_latch *latch);
void ferry_latch_wake(ferry_latch *latch);
bool ferry_latch_is_open(const ferry_latch *latch);
/* Returns whether it opened in time. */
bool ferry_latch_wait(ferry_latch *latch, int64_t timeout_ns);

/* A condition variable on the monotonic clock. The wait returns false at the deadline. */
void ferry_condition_init(pthread_cond_t *condition);
bool ferry_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                          const struct timespec *deadline);

/*
 * Waking a sleeping thread can take as long as a small transfer does. So whoever expects news at
 * once looks for it in a loop first, for a limited time, and lets other threads run in between.
 */
typedef struct ferry_vigil {
    int64_t end_ns;
} ferry_vigil;

/* It lasts no longer than timeout_ns either, unless that is negative. */
ferry_vigil ferry_vigil_begin(int64_t timeout_ns);
bool ferry_vigil_goes_on(ferry_vigil vigil);

#endif
