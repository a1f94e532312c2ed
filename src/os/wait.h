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

/* What is left of a time-out that began at start_ns. */
int64_t ferry_time_left_ns(int64_t timeout_ns, int64_t start_ns);

/* An eventfd that wakes a worker: it can be waited for together with I/O. Returns it, or -errno. */
int ferry_wake_fd_open(void);
void ferry_wake_fd_signal(int wake_fd);
void ferry_wake_fd_clear(int wake_fd);
/* Waits until the wake_fd signals or the time is up, and clears it. Returns whether it was. */
bool ferry_wake_fd_wait(int wake_fd, int64_t timeout_ns);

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
 * Waking a sleeping thread can take as long as a small transfer does. So whoever expects a result
 * at once looks for it in a loop first, for a limited time, and lets other threads run in between.
 */
typedef struct ferry_spin_wait {
    int64_t end_ns;
} ferry_spin_wait;

/* It lasts no longer than timeout_ns either, unless that is negative. */
ferry_spin_wait ferry_spin_wait_begin(int64_t timeout_ns);
bool ferry_spin_wait_continues(ferry_spin_wait spin);

#endif
