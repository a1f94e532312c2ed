/* Plain pread and pwrite, on a pool that grows to the queue's depth as it is needed. */
#include <stdlib.h>

#include "backend/pool.h"
#include "base/error.h"
#include "os/process.h"
#include "os/wait.h"

enum { MAX_POOL = 64 };

struct ferry_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    ferry_link waiting, finished;
    unsigned unfinished;
    bool closing;
    int wake_fd;
    const char *name;
    void (*run)(ferry_io *io);
    unsigned pool_size;
    pthread_t pool[MAX_POOL];
};

static void *serve(void *argument)
{
    ferry_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        if (ferry_list_empty(&queue->waiting)) {
            pthread_cond_wait(&queue->has_work, &queue->lock);
            continue;
        }
        ferry_io *io = FERRY_OWNER(queue->waiting.next, ferry_io, link);
        ferry_list_remove(&io->link);
        pthread_mutex_unlock(&queue->lock);
        queue->run(io);
        pthread_mutex_lock(&queue->lock);
        if (ferry_list_empty(&queue->finished))
            ferry_wake_fd_signal(queue->wake_fd);
        ferry_list_push_back(&queue->finished, &io->link);
        queue->unfinished--;
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static int grow_pool(ferry_queue *queue)
{
    int rc = ferry_thread_start(&queue->pool[queue->pool_size], queue->name, serve, queue);
    queue->pool_size += rc == 0;
    return rc;
}

static void threads_forget(ferry_queue *queue)
{
    free(queue);
}

static void threads_close(ferry_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_broadcast(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    for (unsigned i = 0; i < queue->pool_size; i++)
        pthread_join(queue->pool[i], NULL);
    pthread_cond_destroy(&queue->has_work);
    pthread_mutex_destroy(&queue->lock);
    threads_forget(queue);
}

int ferry_pool_open(const char *name, void (*run)(ferry_io *io), int wake_fd, ferry_queue **out)
{
    ferry_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return ferry_no_memory();
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->has_work, NULL);
    ferry_list_init(&queue->waiting);
    ferry_list_init(&queue->finished);
    queue->wake_fd = wake_fd;
    queue->name = name;
    queue->run = run;
    int rc = grow_pool(queue);
    if (rc < 0) {
        threads_close(queue);
        return ferry_errno_error(rc, NULL, "cannot start a thread");
    }
    *out = queue;
    return 0;
}

static int threads_open(unsigned depth, int wake_fd, ferry_queue **out)
{
    (void)depth;
    return ferry_pool_open("ferry-pread", ferry_io_run, wake_fd, out);
}

static int threads_submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    pthread_mutex_lock(&queue->lock);
    for (unsigned i = 0; i < count; i++)
        ferry_list_push_back(&queue->waiting, &ios[i]->link);
    unsigned wanted = queue->unfinished += count;
    pthread_mutex_unlock(&queue->lock);
    for (unsigned i = 0; i < count; i++)
        pthread_cond_signal(&queue->has_work);
    /* If the system allows no more threads, those that we have get through the queue. */
    while (queue->pool_size < wanted && queue->pool_size < MAX_POOL && grow_pool(queue) == 0) {
    }
    return (int)count;
}

static int collect(ferry_queue *queue, ferry_io **done)
{
    int count = 0;
    pthread_mutex_lock(&queue->lock);
    FERRY_LIST_EACH (link, &queue->finished)
        done[count++] = FERRY_OWNER(link, ferry_io, link);
    ferry_list_init(&queue->finished);
    pthread_mutex_unlock(&queue->lock);
    return count;
}

static int threads_reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    int count = collect(queue, done);
    if (count != 0 || timeout_ns == 0)
        return count;
    ferry_wake_fd_wait(queue->wake_fd, timeout_ns);
    return collect(queue, done);
}

const ferry_backend ferry_threads_backend = {"threads",    threads_open,  threads_submit,
                                             threads_reap, threads_close, threads_forget};
