#include "writer/ring.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/api/file.h"
#include "memory/copy.h"

static size_t memory_size(const ferry_ring *ring)
{
    return ring->buffer_size * ring->buffer_count;
}

int ferry_ring_open(ferry_ring *ring, ferry_engine *engine, const char *path,
                    const ferry_writer_options *options)
{
    ring->buffer_size = options->buffer_size;
    ring->buffer_count = options->buffers;
    ring->requests = (ferry_request **)calloc(ring->buffer_count, sizeof(ferry_request *));
    if (!ring->requests)
        return ferry_no_memory();
    void *memory;
    int rc = ferry_buffer_alloc(memory_size(ring), &memory);
    if (rc < 0)
        return rc;
    ring->memory = memory;
    return ferry_file_open(engine, path, FERRY_OPEN_REPLACE | options->flags, &ring->file);
}

/* The file offset that the current buffer's first byte stands for. */
static uint64_t origin(const ferry_ring *ring)
{
    return ferry_align_down(ring->sent, FERRY_UNIT);
}

static char *address_of(const ferry_ring *ring, uint64_t offset)
{
    return ring->memory + ring->current * ring->buffer_size + (offset - origin(ring));
}

static int reclaim(ferry_ring *ring, uint32_t buffer, int64_t timeout_ns)
{
    ferry_request *request = ring->requests[buffer];
    if (!request)
        return 0;
    int rc = ferry_request_wait(request, timeout_ns);
    if (rc != -ETIMEDOUT) {
        ring->requests[buffer] = NULL; /* First, in case another thread forks. */
        ferry_request_free(request);
    }
    return rc;
}

int ferry_ring_fill(ferry_ring *ring, const char *source, size_t size, int64_t timeout_ns,
                    size_t *taken)
{
    *taken = 0;
    int rc = reclaim(ring, ring->current, timeout_ns);
    if (rc < 0)
        return rc;
    const uint64_t end = ring->end;
    const uint64_t room = origin(ring) + ring->buffer_size - end;
    *taken = ferry_min(size, room);
    ferry_copy(address_of(ring, end), source, *taken, memory_size(ring));
    ring->end = end + *taken;
    return *taken == room ? ferry_ring_send(ring) : 0;
}

int ferry_ring_send(ferry_ring *ring)
{
    const uint64_t size = ring->end - ring->sent;
    if (!size)
        return 0;
    int rc = ferry_write(ring->file, address_of(ring, ring->sent), size, ring->sent,
                         &ring->requests[ring->current]);
    if (rc < 0)
        return rc;
    ring->sent += size;
    ring->current = (ring->current + 1) % ring->buffer_count;
    return 0;
}

int ferry_ring_bypass(ferry_ring *ring, ferry_segment segment, ferry_request **request)
{
    segment.offset = ring->sent;
    int rc = ferry_write_many(ring->file, &segment, 1, NULL, request);
    if (rc < 0)
        return rc;
    ring->sent += segment.size;
    ring->end = ring->sent;
    ring->was_bypassed = true;
    return 0;
}

/* Those requests are the caller's, but a replacement remembers its first failed write. */
int ferry_ring_check_bypassed(const ferry_ring *ring)
{
    return ring->was_bypassed ? ferry_file_check_sticky_error(ring->file) : 0;
}

int ferry_ring_drain(ferry_ring *ring, int64_t timeout_ns)
{
    int rc = ferry_file_drain(ring->file, timeout_ns);
    /* The oldest first, so that the first failure is the one reported. */
    for (uint32_t i = 0; rc == 0 && i < ring->buffer_count; i++)
        rc = reclaim(ring, (ring->current + i) % ring->buffer_count, FERRY_FOREVER);
    return rc < 0 ? rc : ferry_ring_check_bypassed(ring);
}

void ferry_ring_close(ferry_ring *ring)
{
    /* Forgotten before they are freed, in case another thread forks. */
    ferry_file *file = ring->file;
    ferry_request **requests = ring->requests;
    char *memory = ring->memory;
    ring->file = NULL;
    ring->requests = NULL;
    ring->memory = NULL;

    ferry_file_free(file);
    for (uint32_t i = 0; requests && i < ring->buffer_count; i++)
        ferry_request_free(requests[i]);
    free((void *)requests);
    ferry_buffer_free(memory, memory_size(ring));
}
