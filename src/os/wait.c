#include "os/wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SECOND_NS = 1000000000, SPIN_NS = 250000 };
enum { SHUT, SHUT_WITH_SLEEPERS, OPEN };

const struct timespec *ferry_deadline(int64_t timeout_ns, struct timespec *storage)
{
    if (timeout_ns < 0)
        return NULL;
    clock_gettime(CLOCK_MONOTONIC, storage);
    int64_t nanoseconds = storage->tv_nsec + timeout_ns % SECOND_NS;
    storage->tv_sec += timeout_ns / SECOND_NS + nanoseconds / SECOND_NS;
    storage->tv_nsec = nanoseconds % SECOND_NS;
    return storage;
}

int64_t ferry_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * SECOND_NS + now.tv_nsec;
}

int64_t ferry_time_left_ns(int64_t timeout_ns, int64_t start_ns)
{
    if (timeout_ns <= 0)
        return timeout_ns;
    const int64_t spent_ns = ferry_now_ns() - start_ns;
    return spent_ns < timeout_ns ? timeout_ns - spent_ns : 0;
}

int ferry_wake_fd_open(void)
{
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return wake_fd < 0 ? -errno : wake_fd;
}

void ferry_wake_fd_signal(int wake_fd)
{
    eventfd_write(wake_fd, 1);
}

void ferry_wake_fd_clear(int wake_fd)
{
    eventfd_t signals;
    eventfd_read(wake_fd, &signals);
}

bool ferry_wake_fd_wait(int wake_fd, int64_t timeout_ns)
{
    struct pollfd watched = {.fd = wake_fd, .events = POLLIN};
    struct timespec timeout = {timeout_ns / SECOND_NS, timeout_ns % SECOND_NS};
    const bool was_signalled = ppoll(&watched, 1, timeout_ns < 0 ? NULL : &timeout, NULL) > 0;
    if (was_signalled)
        ferry_wake_fd_clear(wake_fd);
    return was_signalled;
}

bool ferry_latch_open(ferry_latch *latch)
{
    return atomic_exchange(&latch->state, OPEN) == SHUT_WITH_SLEEPERS;
}

void ferry_latch_wake(ferry_latch *latch)
{
    syscall(SYS_futex, &latch->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool ferry_latch_is_open(const ferry_latch *latch)
{
    return atomic_load(&latch->state) == OPEN;
}

bool ferry_latch_wait(ferry_latch *latch, int64_t timeout_ns)
{
    if (timeout_ns == 0 || ferry_latch_is_open(latch))
        return ferry_latch_is_open(latch);
    struct timespec storage;
    const struct timespec *deadline = ferry_deadline(timeout_ns, &storage);
    uint32_t expected = SHUT;
    atomic_compare_exchange_strong(&latch->state, &expected, SHUT_WITH_SLEEPERS);
    while (!ferry_latch_is_open(latch))
        if (syscall(SYS_futex, &latch->state, FUTEX_WAIT_BITSET_PRIVATE, SHUT_WITH_SLEEPERS,
                    deadline, NULL, FUTEX_BITSET_MATCH_ANY) < 0 &&
            errno == ETIMEDOUT)
            break;
    return ferry_latch_is_open(latch);
}

void ferry_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool ferry_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                          const struct timespec *deadline)
{
    if (deadline)
        return pthread_cond_timedwait(condition, lock, deadline) != ETIMEDOUT;
    pthread_cond_wait(condition, lock);
    return true;
}

ferry_spin_wait ferry_spin_wait_begin(int64_t timeout_ns)
{
    const bool is_shorter = timeout_ns >= 0 && timeout_ns < SPIN_NS;
    return (ferry_spin_wait){ferry_now_ns() + (is_shorter ? timeout_ns : SPIN_NS)};
}

bool ferry_spin_wait_continues(ferry_spin_wait spin)
{
    sched_yield();
    return ferry_now_ns() < spin.end_ns;
}
