/*
 * A backend moves blocks for one worker, and sees only its own queue. Every call on a queue
 * comes from the thread that opened it. Checking results and retrying is the engine's job.
 */
#ifndef FERRY_BACKEND_BACKEND_H
#define FERRY_BACKEND_BACKEND_H

#include <stdbool.h>
#include <stdint.h>

#include "base/list.h"

typedef struct ferry_io {
    int fd;
    bool is_write;
    char *buffer;
    uint32_t length;
    uint64_t offset;
    int32_t result;  /* Bytes moved, or -errno. */
    ferry_link link; /* The backend's to use. */
} ferry_io;

typedef struct ferry_queue ferry_queue;

typedef struct ferry_backend {
    const char *name;
    /* Returns 0 or a recorded error. The queue never holds more than depth ios. */
    int (*open)(unsigned depth, int wake_fd, ferry_queue **queue);
    /* Returns how many leading ios were taken (0: none for now), or the first one's -errno. */
    int (*submit)(ferry_queue *queue, ferry_io *const *ios, unsigned count);
    /*
     * Waits until an io has finished, wake_fd is signalled or the time is up. Puts finished ios in
     * done, which has room for depth, and returns their count. -errno: the queue is broken.
     */
    int (*reap)(ferry_queue *queue, ferry_io **done, int64_t timeout_ns);
    /* Returns only when nothing can still touch the buffers. */
    void (*close)(ferry_queue *queue);
    /* Releases a queue in a forked child, where its thread and its ios do not exist. */
    void (*forget)(ferry_queue *queue);
} ferry_backend;

extern const ferry_backend ferry_uring_backend, ferry_aio_backend, ferry_threads_backend;

/* Do one io now, by pread or pwrite. */
void ferry_io_run(ferry_io *io);

#endif
