#include "os/parallel.h"

#include "base/arithmetic.h"
#include "os/process.h"

void ferry_parallel_init(ferry_parallel *parallel, const char *name, unsigned threads)
{
    *parallel = (ferry_parallel){.name = name,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .has_tasks = PTHREAD_COND_INITIALIZER,
                                 .is_done = PTHREAD_COND_INITIALIZER,
                                 .wanted_helpers = ferry_min(threads - 1, FERRY_MOST_HELPERS)};
}

/* Holds the lock, except while in a task. */
static void take_tasks(ferry_parallel *parallel)
{
    while (parallel->taken < parallel->count) {
        const size_t index = parallel->taken++;
        pthread_mutex_unlock(&parallel->lock);
        parallel->task(parallel->context, index);
        pthread_mutex_lock(&parallel->lock);
        if (++parallel->finished == parallel->count)
            pthread_cond_signal(&parallel->is_done);
    }
}

static void *help(void *argument)
{
    ferry_parallel *parallel = argument;
    pthread_mutex_lock(&parallel->lock);
    while (!parallel->is_stopping) {
        if (parallel->taken < parallel->count)
            take_tasks(parallel);
        else
            pthread_cond_wait(&parallel->has_tasks, &parallel->lock);
    }
    pthread_mutex_unlock(&parallel->lock);
    return NULL;
}

void ferry_parallel_for(ferry_parallel *parallel, ferry_task *task, void *context, size_t count)
{
    while (parallel->helper_count < parallel->wanted_helpers &&
           parallel->helper_count + 1 < count) {
        if (ferry_thread_start(&parallel->helpers[parallel->helper_count], parallel->name, help,
                               parallel) == 0)
            parallel->helper_count++;
        else /* Fewer threads do the same work. */
            parallel->wanted_helpers = parallel->helper_count;
    }
    pthread_mutex_lock(&parallel->lock);
    parallel->task = task;
    parallel->context = context;
    parallel->count = count;
    parallel->taken = parallel->finished = 0;
    if (count > 1)
        pthread_cond_broadcast(&parallel->has_tasks);
    take_tasks(parallel);
    while (parallel->finished < count)
        pthread_cond_wait(&parallel->is_done, &parallel->lock);
    pthread_mutex_unlock(&parallel->lock);
}

void ferry_parallel_destroy(ferry_parallel *parallel)
{
    pthread_mutex_lock(&parallel->lock);
    parallel->is_stopping = true;
    pthread_cond_broadcast(&parallel->has_tasks);
    pthread_mutex_unlock(&parallel->lock);
    for (size_t i = 0; i < parallel->helper_count; i++)
        pthread_join(parallel->helpers[i], NULL);
    pthread_cond_destroy(&parallel->has_tasks);
    pthread_cond_destroy(&parallel->is_done);
    pthread_mutex_destroy(&parallel->lock);
}
