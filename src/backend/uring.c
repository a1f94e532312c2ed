/* io_uring, through liburing. */
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/error.h"
#include "os/wait.h"

enum { SECOND_NS = 1000000000, RESUBMIT_NS = 1000000, MAX_REFUSALS = 10000 };

struct ferry_queue {
    struct io_uring ring;
    int wake_fd;
    bool listening;    /* A poll on the wake_fd is in the ring. Its user data is NULL. */
    unsigned ios;      /* In the ring, whether or not the kernel has taken them yet. */
    unsigned refusals; /* Submissions in a row that the kernel put off. */
};

/* Newest first; a kernel refuses flags that it does not know. */
static const unsigned setup_flags[] = {
#ifdef IORING_SETUP_DEFER_TASKRUN
    IORING_SETUP_SUBMIT_ALL | IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN,
    IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN,
#endif
    0};

static bool is_passing(int rc)
{
    return rc == -EINTR || rc == -EAGAIN || rc == -EBUSY || rc == -ENOMEM || rc == -ETIME;
}

/* A sandbox may allow setting a ring up and still forbid using it. */
static int try_ring(struct io_uring *ring)
{
    io_uring_prep_nop(io_uring_get_sqe(ring));
    int rc = io_uring_submit_and_wait(ring, 1);
    struct io_uring_cqe *completion = NULL;
    if (rc >= 0)
        rc = io_uring_peek_cqe(ring, &completion);
    if (rc == 0)
        io_uring_cqe_seen(ring, completion);
    return rc;
}

static int uring_open(unsigned depth, int wake_fd, ferry_queue **out)
{
    ferry_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return ferry_no_memory();
    queue->wake_fd = wake_fd;

    int rc = -EINVAL;
    for (size_t i = 0; rc == -EINVAL && i < sizeof setup_flags / sizeof *setup_flags; i++)
        rc = io_uring_queue_init(depth + 1, &queue->ring, setup_flags[i]);
    if (rc < 0) {
        rc = ferry_errno_error(rc, NULL, "cannot set up io_uring");
        goto free_queue;
    }
    if (!(queue->ring.features & IORING_FEAT_EXT_ARG)) {
        rc = ferry_system_error(-ENOSYS, NULL, "io_uring is used only from Linux 5.11 on");
        goto exit_ring;
    }
    rc = io_uring_ring_dontfork(&queue->ring);
    if (rc == 0)
        rc = try_ring(&queue->ring);
    if (rc < 0) {
        rc = ferry_errno_error(rc, NULL, "cannot use io_uring");
        goto exit_ring;
    }
    *out = queue;
    return 0;

exit_ring:
    io_uring_queue_exit(&queue->ring);
free_queue:
    free(queue);
    return rc;
}

static int uring_submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        ferry_io *io = ios[i];
        struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
        if (io->is_write)
            io_uring_prep_write(entry, io->fd, io->buffer, io->length, io->offset);
        else
            io_uring_prep_read(entry, io->fd, io->buffer, io->length, io->offset);
        io_uring_sqe_set_data(entry, io);
    }
    queue->ios += count;
    /* Entries can't be taken back. Reaping resubmits any that are left, and reports errors. */
    io_uring_submit(&queue->ring);
    return (int)count;
}

/* done may be NULL to drop the completions. */
static int collect(ferry_queue *queue, ferry_io **done)
{
    int count = 0;
    struct io_uring_cqe *completion;
    while (io_uring_cq_ready(&queue->ring) && io_uring_peek_cqe(&queue->ring, &completion) == 0) {
        ferry_io *io = io_uring_cqe_get_data(completion);
        if (io) {
            io->result = completion->res;
            queue->ios--;
            if (done)
                done[count++] = io;
        } else {
            queue->listening = false;
            ferry_wake_fd_clear(queue->wake_fd);
        }
        io_uring_cqe_seen(&queue->ring, completion);
    }
    return count;
}

static int await_completion(ferry_queue *queue, int64_t timeout_ns)
{
    struct __kernel_timespec timeout = {timeout_ns / SECOND_NS, timeout_ns % SECOND_NS};
    struct io_uring_cqe *completion;
    int rc = io_uring_wait_cqe_timeout(&queue->ring, &completion, timeout_ns < 0 ? NULL : &timeout);
    return rc < 0 && !is_passing(rc) ? rc : 0;
}

static int uring_reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    if (!queue->listening) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
        io_uring_prep_poll_add(entry, queue->wake_fd, POLLIN);
        io_uring_sqe_set_data(entry, NULL);
        queue->listening = true;
    }
    int rc = io_uring_sq_ready(&queue->ring) ? io_uring_submit(&queue->ring) : 0;
    queue->refusals = rc < 0 ? queue->refusals + 1 : 0;
    if (rc < 0 && (!is_passing(rc) || queue->refusals > MAX_REFUSALS))
        return rc;
    if (io_uring_sq_ready(&queue->ring))
        timeout_ns = RESUBMIT_NS;
    rc = await_completion(queue, timeout_ns);
    return rc < 0 ? rc : collect(queue, done);
}

static void uring_close(ferry_queue *queue)
{
    /* Tearing a ring down does not wait for the device, so see out what the kernel took. */
    for (collect(queue, NULL); queue->ios + queue->listening > io_uring_sq_ready(&queue->ring);
         collect(queue, NULL)) {
        ferry_wake_fd_signal(queue->wake_fd);
        if (await_completion(queue, -1) < 0)
            break;
    }
    io_uring_queue_exit(&queue->ring);
    free(queue);
}

static void uring_forget(ferry_queue *queue)
{
    close(queue->ring.ring_fd);
    free(queue);
}

const ferry_backend ferry_uring_backend = {"uring",    uring_open,  uring_submit,
                                           uring_reap, uring_close, uring_forget};
