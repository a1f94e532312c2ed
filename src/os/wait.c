#include "os/wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SECOND_NS = 1000000000, VIGIL_NS = 250000 };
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

int ferry_bell_open(void)
{
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return bell < 0 ? -errno : bell;
}

void ferry_bell_ring(int bell)
{
    eventfd_write(bell, 1);
}

void ferry_bell_silence(int bell)
{
    eventfd_t rings;
    eventfd_read(bell, &rings);
}

bool ferry_bell_wait(int bell, int64_t timeout_ns)
{
    struct pollfd watched = {.fd = bell, .events = POLLIN};
    struct timespec timeout = {timeout_ns / SECOND_NS, timeout_ns % SECOND_NS};
    const bool has_rung = ppoll(&watched, 1, timeout_ns < 0 ? NULL : &timeout, NULL) > 0;
    if (has_rung)
        ferry_bell_silence(bell);
    return has_rung;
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

ferry_vigil ferry_vigil_begin(int64_t timeout_ns)
{
    const bool is_shorter = timeout_ns >= 0 && timeout_ns < VIGIL_NS;
    return (ferry_vigil){ferry_now_ns() + (is_shorter ? timeout_ns : VIGIL_NS)};
}

bool ferry_vigil_goes_on(ferry_vigil vigil)
{
    sched_yield();
    return ferry_now_ns() < vigil.end_ns;
}
