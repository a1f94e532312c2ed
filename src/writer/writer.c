/* A writer: a ring, a lock, and a memory of the first failure. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "engine/core/callbacks.h"
#include "os/wait.h"
#include "writer/ring.h"

enum { DEFAULT_BUFFERS = 4, MOST_BUFFERS = 1024 };
#define LARGEST_DEFAULT_RING (32 * FERRY_MIB)

struct ferry_writer {
    pthread_mutex_t lock;
    pid_t opener;
    ferry_ring ring;
    ferry_save_info info; /* Outlasts the ring's file. */
    bool is_published;
    bool is_aborted;
    ferry_sticky_error failure;
    char path[];
};

static int resolve_options(ferry_engine *engine, const ferry_writer_options *given,
                           ferry_writer_options *options)
{
    int rc = ferry_sized_import(options, sizeof *options, given, "ferry_writer_options");
    if (rc < 0)
        return rc;
    if (options->flags & ~(unsigned)(FERRY_OPEN_NOT_DURABLE | FERRY_OPEN_ATOMIC |
                                     FERRY_OPEN_IN_PLACE | FERRY_OPEN_FOLLOW))
        return ferry_argument_error(-EINVAL, NULL, "writer flags 0x%x make no sense",
                                    options->flags);
    if (options->buffers == 1 || options->buffers > MOST_BUFFERS)
        return ferry_argument_error(-EINVAL, NULL, "buffers must be from 2 to %d, not %" PRIu32,
                                    MOST_BUFFERS, options->buffers);
    if (options->buffer_size % FERRY_UNIT || options->buffer_size > FERRY_GIB)
        return ferry_argument_error(
            -EINVAL, NULL, "buffer_size must be a multiple of 4 KiB up to 1 GiB, not %" PRIu64,
            options->buffer_size);
    if (!options->buffers)
        options->buffers = DEFAULT_BUFFERS;
    if (options->buffer_size)
        return 0;

    ferry_engine_options in_effect = {.struct_size = sizeof in_effect};
    rc = ferry_engine_get_options(engine, &in_effect);
    const uint64_t share =
        ferry_min(in_effect.staging_bytes, LARGEST_DEFAULT_RING) / options->buffers;
    options->buffer_size = ferry_max(FERRY_UNIT, ferry_align_down(share, FERRY_UNIT));
    return rc;
}

int ferry_writer_open(ferry_engine *engine, const char *path, const ferry_writer_options *given,
                      ferry_writer **out)
{
    if (out)
        *out = NULL;
    if (!path || !out)
        return ferry_argument_error(-EINVAL, path, "%s is NULL", path ? "writer" : "path");
    ferry_writer_options options;
    int rc = resolve_options(engine, given, &options);
    if (rc < 0)
        return rc;

    const size_t path_bytes = strlen(path) + 1;
    ferry_writer *writer = calloc(1, sizeof *writer + path_bytes);
    if (!writer)
        return ferry_no_memory();
    memcpy(writer->path, path, path_bytes);
    pthread_mutex_init(&writer->lock, NULL);
    writer->opener = getpid();
    writer->info.struct_size = sizeof writer->info;
    rc = ferry_ring_open(&writer->ring, engine, path, &options);
    if (rc == 0)
        rc = ferry_file_get_save_info(writer->ring.file, &writer->info);
    if (rc < 0)
        ferry_writer_free(writer);
    else
        *out = writer;
    return rc;
}

/* A child never takes the lock, which a thread that it does not have may hold. */
static int lock(ferry_writer *writer)
{
    if (!writer)
        return ferry_argument_error(-EINVAL, NULL, "writer is NULL");
    if (writer->opener != getpid())
        return ferry_argument_error(-EBADF, writer->path, "the writer was opened before fork");
    ferry_lock_deferring_callbacks(&writer->lock);
    return 0;
}

static int keep_unless_timed_out(ferry_writer *writer, int rc)
{
    return rc == -ETIMEDOUT ? rc : ferry_sticky_error_keep(&writer->failure, rc);
}

static int check_can_append(ferry_writer *writer)
{
    if (writer->is_aborted)
        return ferry_system_error(-ECANCELED, writer->path,
                                  "the writer was stopped before its end");
    if (writer->failure.code)
        return ferry_sticky_error_report(&writer->failure);
    if (writer->is_published)
        return ferry_argument_error(-EBADF, writer->path, "the writer is closed");
    return ferry_sticky_error_keep(&writer->failure, ferry_ring_check_bypassed(&writer->ring));
}

static int append(ferry_writer *writer, const char *source, size_t size, int64_t timeout_ns,
                  size_t *taken)
{
    const int64_t start_ns = timeout_ns > 0 ? ferry_now_ns() : 0;
    for (int64_t left_ns = timeout_ns; *taken < size;) {
        size_t more;
        int rc = ferry_ring_fill(&writer->ring, source + *taken, size - *taken, left_ns, &more);
        *taken += more;
        if (rc < 0)
            return keep_unless_timed_out(writer, rc);
        left_ns = ferry_time_left_ns(timeout_ns, start_ns);
        if (left_ns == 0 && *taken < size)
            return ferry_system_error(-ETIMEDOUT, writer->path, "the time is up, with bytes to go");
    }
    return 0;
}

int ferry_writer_write_some(ferry_writer *writer, const void *source, size_t size,
                            int64_t timeout_ns, size_t *taken)
{
    if (!taken)
        return ferry_argument_error(-EINVAL, NULL, "taken is NULL");
    *taken = 0;
    if (size && (!source || size > FERRY_MAX_OFFSET))
        return ferry_argument_error(-EINVAL, NULL, "there can't be %zu bytes at address %p", size,
                                    source);
    int rc = lock(writer);
    if (rc < 0)
        return rc;
    rc = check_can_append(writer);
    if (rc == 0)
        rc = append(writer, source, size, timeout_ns, taken);
    ferry_unlock_running_callbacks(&writer->lock);
    return rc;
}

int ferry_writer_write(ferry_writer *writer, const void *source, size_t size)
{
    size_t taken;
    return ferry_writer_write_some(writer, source, size, FERRY_FOREVER, &taken);
}

static int send_buffered(ferry_writer *writer)
{
    int rc = check_can_append(writer);
    return rc < 0 ? rc : ferry_sticky_error_keep(&writer->failure, ferry_ring_send(&writer->ring));
}

int ferry_writer_submit(ferry_writer *writer, const ferry_segment *segment, ferry_request **request)
{
    if (request)
        *request = NULL;
    int rc = segment ? lock(writer) : ferry_argument_error(-EINVAL, NULL, "segment is NULL");
    if (rc < 0)
        return rc;
    rc = send_buffered(writer);
    if (rc == 0)
        rc = ferry_ring_bypass(&writer->ring, *segment, request);
    ferry_unlock_running_callbacks(&writer->lock);
    return rc;
}

int ferry_writer_get_save_info(ferry_writer *writer, ferry_save_info *info)
{
    int rc = lock(writer);
    if (rc < 0)
        return rc;
    rc = ferry_sized_export(info, &writer->info, sizeof writer->info, "ferry_save_info");
    ferry_unlock_running_callbacks(&writer->lock);
    return rc;
}

uint64_t ferry_writer_size(const ferry_writer *writer)
{
    return writer ? writer->ring.end : 0;
}

int ferry_writer_drain(ferry_writer *writer, int64_t timeout_ns)
{
    int rc = lock(writer);
    if (rc < 0)
        return rc;
    rc = send_buffered(writer);
    if (rc == 0)
        rc = keep_unless_timed_out(writer, ferry_ring_drain(&writer->ring, timeout_ns));
    ferry_unlock_running_callbacks(&writer->lock);
    return rc;
}

int ferry_writer_close(ferry_writer *writer)
{
    int rc = lock(writer);
    if (rc < 0)
        return rc;
    if (!writer->is_published) {
        rc = send_buffered(writer);
        if (rc == 0) {
            rc = ferry_sticky_error_keep(&writer->failure, ferry_file_close(writer->ring.file));
            (void)ferry_file_get_save_info(writer->ring.file, &writer->info);
        }
        writer->is_published = rc == 0;
        ferry_ring_close(&writer->ring);
        if (rc < 0) /* Cancelling the other buffers has replaced the thread's latest error. */
            rc = check_can_append(writer);
    }
    ferry_unlock_running_callbacks(&writer->lock);
    return rc;
}

void ferry_writer_abort(ferry_writer *writer)
{
    if (!writer || lock(writer) < 0)
        return;
    writer->is_aborted = !writer->is_published && !writer->failure.code;
    ferry_ring_close(&writer->ring);
    ferry_unlock_running_callbacks(&writer->lock);
}

void ferry_writer_free(ferry_writer *writer)
{
    if (!writer)
        return;
    ferry_ring_close(&writer->ring);
    if (writer->opener == getpid())
        pthread_mutex_destroy(&writer->lock);
    free(writer->failure.details);
    free(writer);
}
