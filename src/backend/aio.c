/* Linux AIO, through its four system calls. Each completion signals the worker's wake_fd. */
#include <linux/aio_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "os/wait.h"

enum { BATCH = 64 };

struct ferry_queue {
    aio_context_t context;
    int wake_fd;
    unsigned depth;
    struct io_event events[];
};

static int aio_open(unsigned depth, int wake_fd, ferry_queue **out)
{
    ferry_queue *queue = calloc(1, sizeof *queue + depth * sizeof *queue->events);
    if (!queue)
        return ferry_no_memory();
    queue->wake_fd = wake_fd;
    queue->depth = depth;
    if (syscall(SYS_io_setup, depth, &queue->context) < 0) {
        int rc = ferry_errno_error(-errno, NULL, "cannot set up Linux AIO%s",
                                   errno == EAGAIN ? " (fs.aio-max-nr is used up)" : "");
        free(queue);
        return rc;
    }
    *out = queue;
    return 0;
}

static int aio_submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    /* The kernel copies the control blocks, so they need not outlive the call. */
    struct iocb blocks[BATCH], *pointers[BATCH];
    count = (unsigned)ferry_min(count, BATCH);
    for (unsigned i = 0; i < count; i++) {
        blocks[i] = (struct iocb){
            .aio_data = (uintptr_t)ios[i],
            .aio_lio_opcode = ios[i]->is_write ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
            .aio_fildes = (uint32_t)ios[i]->fd,
            .aio_buf = (uintptr_t)ios[i]->buffer,
            .aio_nbytes = ios[i]->length,
            .aio_offset = (int64_t)ios[i]->offset,
            .aio_flags = IOCB_FLAG_RESFD,
            .aio_resfd = (uint32_t)queue->wake_fd,
        };
        pointers[i] = &blocks[i];
    }
    long taken = syscall(SYS_io_submit, queue->context, (long)count, pointers);
    return taken < 0 ? -errno : (int)taken;
}

static int collect(ferry_queue *queue, ferry_io **done)
{
    struct timespec at_once = {0, 0};
    long count =
        syscall(SYS_io_getevents, queue->context, 0L, (long)queue->depth, queue->events, &at_once);
    if (count < 0)
        return errno == EINTR ? 0 : -errno;
    for (long i = 0; i < count; i++) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel hands back our own pointer */
        done[i] = (ferry_io *)(uintptr_t)queue->events[i].data;
        done[i]->result = (int32_t)queue->events[i].res;
    }
    return (int)count;
}

static int aio_reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    int count = collect(queue, done);
    if (count != 0 || timeout_ns == 0)
        return count;
    ferry_wake_fd_wait(queue->wake_fd, timeout_ns);
    return collect(queue, done);
}

static void aio_forget(ferry_queue *queue)
{
    free(queue);
}

static void aio_close(ferry_queue *queue)
{
    syscall(SYS_io_destroy, queue->context);
    aio_forget(queue);
}

const ferry_backend ferry_aio_backend = {"aio",    aio_open,  aio_submit,
                                         aio_reap, aio_close, aio_forget};
