/* Threads that share the caller's loops. Keep them for one call only, so fork finds none idle. */
#ifndef FERRY_OS_PARALLEL_H
#define FERRY_OS_PARALLEL_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* Beyond this, memory bandwidth is the limit. */
#define FERRY_MOST_HELPERS 15

typedef void ferry_task(void *context, size_t index);

typedef struct ferry_parallel {
    const char *name; /* Of the helpers. */
    pthread_mutex_t lock;
    pthread_cond_t has_tasks, is_done;
    ferry_task *task;
    void *context;
    size_t count, taken, finished;
    bool is_stopping;
    size_t wanted_helpers, helper_count;
    pthread_t helpers[FERRY_MOST_HELPERS];
} ferry_parallel;

/* threads counts the caller. Helpers start when there is work for them. */
void ferry_parallel_init(ferry_parallel *parallel, const char *name, unsigned threads);

/* Run task for each index below count, and return when all are done. */
void ferry_parallel_for(ferry_parallel *parallel, ferry_task *task, void *context, size_t count);

void ferry_parallel_destroy(ferry_parallel *parallel);

#endif
