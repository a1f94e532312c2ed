#include "os/parallel.h"

#include "base/arithmetic.h"
#include "os/process.h"

void ferry_team_init(ferry_team *team, unsigned threads)
{
    *team = (ferry_team){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_tasks = PTHREAD_COND_INITIALIZER,
                         .is_done = PTHREAD_COND_INITIALIZER,
                         .wanted_helpers = ferry_min(threads - 1, FERRY_MOST_HELPERS)};
}

/* Holds the lock, except while in a task. */
static void take_tasks(ferry_team *team)
{
    while (team->taken < team->count) {
        const size_t index = team->taken++;
        pthread_mutex_unlock(&team->lock);
        team->task(team->context, index);
        pthread_mutex_lock(&team->lock);
        if (++team->finished == team->count)
            pthread_cond_signal(&team->is_done);
    }
}

static void *help(void *argument)
{
    ferry_team *team = argument;
    pthread_mutex_lock(&team->lock);
    while (!team->is_stopping) {
        if (team->taken < team->count)
            take_tasks(team);
        else
            pthread_cond_wait(&team->has_tasks, &team->lock);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

void ferry_team_run(ferry_team *team, ferry_task *task, void *context, size_t count)
{
    while (team->helper_count < team->wanted_helpers && team->helper_count + 1 < count) {
        if (ferry_thread_start(&team->helpers[team->helper_count], "ferry-adamw", help, team) == 0)
            team->helper_count++;
        else /* Fewer threads do the same work. */
            team->wanted_helpers = team->helper_count;
    }
    pthread_mutex_lock(&team->lock);
    team->task = task;
    team->context = context;
    team->count = count;
    team->taken = team->finished = 0;
    if (count > 1)
        pthread_cond_broadcast(&team->has_tasks);
    take_tasks(team);
    while (team->finished < count)
        pthread_cond_wait(&team->is_done, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

void ferry_team_destroy(ferry_team *team)
{
    pthread_mutex_lock(&team->lock);
    team->is_stopping = true;
    pthread_cond_broadcast(&team->has_tasks);
    pthread_mutex_unlock(&team->lock);
    for (size_t i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i], NULL);
    pthread_cond_destroy(&team->has_tasks);
    pthread_cond_destroy(&team->is_done);
    pthread_mutex_destroy(&team->lock);
}
