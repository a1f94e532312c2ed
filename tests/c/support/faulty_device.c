#include "support/faulty_device.h"

#include <fcntl.h>
#include <unistd.h>

#include "backend/backend.h"
#include "engine/api/engine.h"
#include "os/wait.h"
#include "support/support.h"

struct faulty_device device;
static _Atomic uint64_t next_seed;

struct ferry_queue {
    uint64_t seed;
    int wake_fd;
    unsigned depth, count;
    ferry_io *held[];
};

static bool sometimes(ferry_queue *queue)
{
    return device.is_erratic && random_below(&queue->seed, 6) == 0;
}

static int faulty_open(unsigned depth, int wake_fd, ferry_queue **queue)
{
    *queue = malloc(sizeof **queue + depth * sizeof(ferry_io *));
    if (!*queue)
        abort();
    **queue = (ferry_queue){.seed = next_seed++, .wake_fd = wake_fd, .depth = depth};
    return 0;
}

static int faulty_submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    int error = atomic_exchange(&device.submit_error, 0);
    if (error || sometimes(queue))
        return error ? error : -EAGAIN;
    if (sometimes(queue))
        count = (unsigned)random_below(&queue->seed, count);
    if (queue->count + count > queue->depth)
        abort();
    for (unsigned i = 0; i < count; i++)
        queue->held[queue->count++] = ios[i];
    device.queued += count;
    return (int)count;
}

static void run(ferry_queue *queue, ferry_io *io)
{
    int error = io->is_write ? device.write_error : device.read_error;
    if (error && device.error_offset - io->offset < io->length) {
        if (!io->is_write) /* A failed read may leave anything behind. */
            memset(io->buffer, 0xEE, io->length);
        io->result = error;
    } else if (device.direct_alignment && (io->offset | io->length) % device.direct_alignment &&
               (fcntl(io->fd, F_GETFL) & O_DIRECT)) {
        io->result = -EINVAL;
    } else if ((uintptr_t)io->buffer - (uintptr_t)device.unreachable < device.unreachable_size) {
        io->result = -EFAULT;
    } else if (device.moves_nothing) {
        io->result = 0;
    } else if (sometimes(queue)) {
        io->result = random_below(&queue->seed, 2) ? -EINTR : -EAGAIN;
    } else {
        ferry_io part = *io;
        const bool is_short = sometimes(queue);
        const uint32_t reported = is_short ? random_below(&queue->seed, io->length) : io->length;
        part.length = (uint32_t)ferry_min(io->length, ferry_align_up(reported, FERRY_UNIT));
        const char flip = device.corrupts ? 1 : 0;
        if (flip && io->is_write)
            io->buffer[0] ^= 1;
        ferry_io_run(&part);
        if (flip)
            io->buffer[0] ^= 1;
        io->result = part.result < 0 ? part.result : (int32_t)ferry_min(part.result, reported);
    }
}

static int faulty_reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    int error = atomic_exchange(&device.reap_error, 0);
    if (error)
        return error;
    if (device.is_stalled) {
        ferry_wake_fd_wait(queue->wake_fd, timeout_ns ? MILLISECOND_NS : 0);
        return 0;
    }
    unsigned count = 1 + (unsigned)random_below(&queue->seed, ferry_min(queue->count, 3));
    for (unsigned i = 0; i < count; i++) {
        uint64_t pick = random_below(&queue->seed, queue->count);
        done[i] = queue->held[pick];
        queue->held[pick] = queue->held[--queue->count];
        run(queue, done[i]);
        device.queued--;
    }
    return (int)count;
}

static void faulty_close(ferry_queue *queue)
{
    device.queued -= queue->count;
    free(queue);
}

ferry_engine *make_faulty_engine(const ferry_engine_options *options, uint64_t seed)
{
    static const ferry_backend faulty = {"faulty",    faulty_open,  faulty_submit,
                                         faulty_reap, faulty_close, faulty_close};
    static const ferry_backend *const only[] = {&faulty, NULL};
    memset(&device, 0, sizeof device);
    next_seed = seed << 16;
    ferry_engine *engine;
    assert_ok(ferry_engine_create_on(only, options, &engine));
    return engine;
}

void await_queued(unsigned count)
{
    for (int tries = 0; device.queued < count && tries < 30000; tries++)
        usleep(1000);
    assert_int_equal(device.queued, count);
}
