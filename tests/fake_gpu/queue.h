/* Streams of work, and the thread that plays the GPUs. All but that thread need the lock. */
#ifndef FAKE_GPU_QUEUE_H
#define FAKE_GPU_QUEUE_H

#include "machine.h"

struct CUevent_st {
    CUevent next;
    int device;
    bool is_destroyed;
    uint64_t awaited; /* The number of the work that will complete it, or 0. */
};

/* A copy of rows, an event's record, or a stall. */
typedef struct work {
    struct work *next;
    uint64_t number;
    int64_t ready_ns;
    char *to;
    const char *from;
    size_t to_pitch, from_pitch, width, height;
    region *used[2];
    bool is_transfer; /* It crosses the link, which a kernel does not. */
    bool fails;
    CUevent event;
    bool stalls;
} work;

struct CUstream_st {
    CUstream next, next_busy;
    int device;
    bool is_legacy, is_blocking, is_destroyed;
    work *first, *last;
};

CUstream new_stream(int device, bool is_blocking);

/* The stream that a handle names on this device; NULL if it is destroyed or none at all. */
CUstream find_stream(CUstream handle, int device);

/* Returns the work's number. */
uint64_t enqueue(CUstream stream, work fields);

void await_stream(CUstream stream);

#endif
