#include "turns.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "chance.h"
#include "support/wrap.h"

enum { MOST_THREADS = 16, MOST_DESCRIPTORS = 1024, MOST_TURNS = 2000000, SECOND_NS = 1000000000 };
#define NEVER INT64_MAX

typedef struct player {
    enum { UNUSED, AWAKE, ASLEEP, ENDED } state;
    const void *awaited;
    int64_t deadline_ns;
    sem_t turn;
    pthread_t thread;
    void *(*run)(void *);
    void *argument;
} player;

static player players[MOST_THREADS];
static player *current;
static int64_t now_ns;
static uint64_t turns_taken, preemption_odds;
static bool is_signalled[MOST_DESCRIPTORS];

void turns_start(void)
{
    current = players;
    current->state = AWAKE;
    sem_init(&current->turn, 0, 0);
    now_ns = 0;
    turns_taken = 0;
    preemption_odds = (uint64_t[]){3, 20, 1000}[below(3)];
}

void turns_end(void)
{
    for (player *each = players + 1; each < players + MOST_THREADS; each++)
        require(each->state == UNUSED, "a thread was left behind");
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        is_signalled[fd] = false;
}

int64_t turns_now_ns(void)
{
    return now_ns;
}

static player *choose_next(void)
{
    require(++turns_taken < MOST_TURNS, "the threads go round and round");
    for (now_ns += (int64_t)below(2000);;) {
        player *able[MOST_THREADS];
        unsigned count = 0;
        int64_t earliest_ns = NEVER;
        for (player *each = players; each < players + MOST_THREADS; each++)
            if (each->state == AWAKE || (each->state == ASLEEP && each->deadline_ns <= now_ns))
                able[count++] = each;
            else if (each->state == ASLEEP && each->deadline_ns < earliest_ns)
                earliest_ns = each->deadline_ns;
        if (count)
            return able[below(count)];
        require(earliest_ns != NEVER, "every thread waits for another");
        now_ns = earliest_ns;
    }
}

static void await_turn(player *self)
{
    while (sem_wait(&self->turn) < 0) {
    }
}

static void pass_turn(void)
{
    player *self = current;
    const bool has_ended = self->state == ENDED;
    current = choose_next();
    if (current == self)
        return;
    sem_post(&current->turn);
    if (!has_ended)
        await_turn(self);
}

static void maybe_pass_turn(void)
{
    if (one_in(preemption_odds))
        pass_turn();
}

/* Returns whether it was woken in time. */
static bool sleep_on(const void *awaited, int64_t deadline_ns)
{
    player *self = current;
    self->state = ASLEEP;
    self->awaited = awaited;
    self->deadline_ns = deadline_ns;
    pass_turn();
    const bool was_woken = self->state == AWAKE;
    self->state = AWAKE;
    return was_woken;
}

static void wake(const void *awaited, unsigned most)
{
    for (player *each = players; most && each < players + MOST_THREADS; each++)
        if (each->state == ASLEEP && each->awaited == awaited) {
            each->state = AWAKE;
            most--;
        }
}

void turns_sleep(int64_t duration_ns)
{
    sleep_on(NULL, now_ns + duration_ns);
}

static int64_t nanoseconds(const struct timespec *time)
{
    return time ? time->tv_sec * SECOND_NS + time->tv_nsec : NEVER;
}

int turns_futex(const long *words, long *result)
{
    const _Atomic uint32_t *word = (const _Atomic uint32_t *)words[0];
    const int operation = (int)words[1];
    *result = 0;
    if (operation == FUTEX_WAKE_PRIVATE) {
        wake((const void *)word, MOST_THREADS);
        return true;
    }
    if (operation != FUTEX_WAIT_BITSET_PRIVATE)
        return false;
    maybe_pass_turn();
    if (*word == (uint32_t)words[2] &&
        !sleep_on((const void *)word, nanoseconds((const struct timespec *)words[3]))) {
        errno = ETIMEDOUT;
        *result = -1;
    }
    return true;
}

WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    (void)clock;
    now_ns += 100;
    *time = (struct timespec){now_ns / SECOND_NS, now_ns % SECOND_NS};
    return 0;
}

WRAP(int, sched_yield, void)
{
    turns_sleep(20000);
    return 0;
}

static void *play(void *argument)
{
    player *self = argument;
    await_turn(self);
    void *result = self->run(self->argument);
    self->state = ENDED;
    wake(self, 1);
    pass_turn();
    return result;
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    player *newcomer = players;
    while (newcomer->state != UNUSED)
        require(++newcomer < players + MOST_THREADS, "there are too many threads");
    *newcomer = (player){.state = AWAKE, .run = run, .argument = argument};
    sem_init(&newcomer->turn, 0, 0);
    require(__real_pthread_create(thread, attributes, play, newcomer) == 0, "no thread starts");
    newcomer->thread = *thread;
    return 0;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    player *other = players + 1;
    while (other->state == UNUSED || !pthread_equal(other->thread, thread))
        require(++other < players + MOST_THREADS, "an unknown thread was joined");
    while (other->state != ENDED)
        sleep_on(other, NEVER);
    const int error = __real_pthread_join(thread, result);
    other->state = UNUSED;
    return error;
}

WRAP(int, pthread_mutex_lock, pthread_mutex_t *lock)
{
    maybe_pass_turn();
    while (pthread_mutex_trylock(lock) != 0)
        sleep_on(lock, NEVER);
    return 0;
}

WRAP(int, pthread_mutex_unlock, pthread_mutex_t *lock)
{
    wake(lock, MOST_THREADS);
    const int error = __real_pthread_mutex_unlock(lock);
    maybe_pass_turn();
    return error;
}

WRAP(int, pthread_cond_timedwait, pthread_cond_t *condition, pthread_mutex_t *lock,
     const struct timespec *deadline)
{
    wake(lock, MOST_THREADS);
    __real_pthread_mutex_unlock(lock);
    const bool was_woken = sleep_on(condition, nanoseconds(deadline));
    __wrap_pthread_mutex_lock(lock);
    return was_woken ? 0 : ETIMEDOUT;
}

WRAP(int, pthread_cond_wait, pthread_cond_t *condition, pthread_mutex_t *lock)
{
    return __wrap_pthread_cond_timedwait(condition, lock, NULL);
}

WRAP(int, pthread_cond_signal, pthread_cond_t *condition)
{
    wake(condition, 1);
    return 0;
}

WRAP(int, pthread_cond_broadcast, pthread_cond_t *condition)
{
    wake(condition, MOST_THREADS);
    return 0;
}

WRAP(int, eventfd_write, int wake_fd, eventfd_t signals)
{
    (void)signals;
    is_signalled[wake_fd] = true;
    wake(&is_signalled[wake_fd], MOST_THREADS);
    return 0;
}

WRAP(int, eventfd_read, int wake_fd, eventfd_t *signals)
{
    *signals = is_signalled[wake_fd];
    is_signalled[wake_fd] = false;
    return 0;
}

/* The library polls nothing but one wake_fd at a time. */
WRAP(int, ppoll, struct pollfd *wake_fd, nfds_t count, const struct timespec *timeout,
     const sigset_t *signals)
{
    (void)count;
    (void)signals;
    if (!is_signalled[wake_fd->fd])
        sleep_on(&is_signalled[wake_fd->fd], timeout ? now_ns + nanoseconds(timeout) : NEVER);
    return is_signalled[wake_fd->fd];
}
