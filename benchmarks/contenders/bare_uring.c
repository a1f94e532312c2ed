/*
 * The device's limit: a loop that does nothing but keep an io_uring queue full.
 * It shares no code with the library. benchmarks/limit.py loads it.
 */
#include <errno.h>
#include <liburing.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Block i is at memory + i * block_size, and at offsets[i] in the file. */
typedef struct transfer {
    int fd;
    bool writing;
    char *memory;
    uint64_t size;
    uint64_t block_size;
    const uint64_t *offsets;
} transfer;

/** Return 0, or a negative errno once nothing is in flight. A short block is -EIO. */
__attribute__((visibility("default"))) int bare_uring_run(const transfer *task, unsigned depth);

static void queue_block(struct io_uring *ring, const transfer *task, uint64_t index)
{
    uint64_t start = index * task->block_size;
    uint64_t left = task->size - start;
    unsigned length = left < task->block_size ? left : task->block_size;
    struct io_uring_sqe *sqe = io_uring_get_sqe(ring);
    if (task->writing)
        io_uring_prep_write(sqe, task->fd, task->memory + start, length, task->offsets[index]);
    else
        io_uring_prep_read(sqe, task->fd, task->memory + start, length, task->offsets[index]);
    sqe->user_data = length;
}

int bare_uring_run(const transfer *task, unsigned depth)
{
    struct io_uring ring;
    int rc = io_uring_queue_init(depth, &ring, 0);
    if (rc < 0)
        return rc;

    uint64_t blocks = (task->size + task->block_size - 1) / task->block_size;
    uint64_t queued = 0;
    uint64_t finished = 0;
    while (finished < queued || (rc == 0 && queued < blocks)) {
        while (rc == 0 && queued < blocks && queued - finished < depth)
            queue_block(&ring, task, queued++);

        int submitted = io_uring_submit_and_wait(&ring, 1);
        if (submitted < 0 && submitted != -EINTR && submitted != -EAGAIN) {
            rc = submitted;
            if (queued - finished == io_uring_sq_ready(&ring))
                break;
        }

        struct io_uring_cqe *cqe;
        while (io_uring_peek_cqe(&ring, &cqe) == 0) {
            if (rc == 0 && cqe->res != (int)cqe->user_data)
                rc = cqe->res < 0 ? cqe->res : -EIO;
            io_uring_cqe_seen(&ring, cqe);
            finished++;
        }
    }
    io_uring_queue_exit(&ring);
    return rc;
}
