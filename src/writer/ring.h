/* Buffers that take turns to gather a file's next bytes. It is not thread-safe. */
#ifndef FERRY_WRITER_RING_H
#define FERRY_WRITER_RING_H

#include "tensorferry.h"

typedef struct ferry_ring {
    ferry_file *file;
    char *memory;
    ferry_request **requests; /* Each buffer's latest, until its outcome has been seen. */
    uint64_t buffer_size;
    uint32_t buffer_count;
    uint32_t current;
    bool was_bypassed;
    /* The current buffer holds the file's bytes [sent, end), each congruent with its offset. */
    uint64_t sent;
    _Atomic uint64_t end;
} ferry_ring;

/* The ring must be zeroed. Follow it with ferry_ring_close(), even if it fails. */
int ferry_ring_open(ferry_ring *ring, ferry_engine *engine, const char *path,
                    const ferry_writer_options *options);

/* Append as much as one buffer has room for, waiting up to timeout_ns for it to drain. */
int ferry_ring_fill(ferry_ring *ring, const char *source, size_t size, int64_t timeout_ns,
                    size_t *taken);

/* Start writing what the current buffer holds, and move on to the next. */
int ferry_ring_send(ferry_ring *ring);

/* Start appending a segment that does not pass through a buffer. Everything must be sent. */
int ferry_ring_bypass(ferry_ring *ring, ferry_segment segment, ferry_request **request);

/* Once a segment has bypassed the buffers, report any write that has failed so far. */
int ferry_ring_check_bypassed(const ferry_ring *ring);

/* Wait for all that has been sent, and report the buffers' outcomes. */
int ferry_ring_drain(ferry_ring *ring, int64_t timeout_ns);

/* Release everything, throwing the file away unless it has been closed. May be repeated. */
void ferry_ring_close(ferry_ring *ring);

#endif
