/* A backend over real files that runs its queue in random order, and misbehaves on request. */
#ifndef TEST_FAULTY_DEVICE_H
#define TEST_FAULTY_DEVICE_H

#include <stdatomic.h>

#include "tensorferry.h"

extern struct faulty_device {
    _Atomic bool is_stalled;
    _Atomic bool is_erratic; /* Short transfers, EINTR, EAGAIN and a full queue, at random. */
    _Atomic bool corrupts;   /* Flips the first bit of each transfer, and reports success. */
    _Atomic bool moves_nothing;
    _Atomic unsigned direct_alignment; /* If set, direct ios that are not whole such units fail. */
    const char *_Atomic unreachable;   /* Memory that it can't pin. */
    _Atomic size_t unreachable_size;
    _Atomic int read_error, write_error; /* A negative errno for ios that cover error_offset. */
    _Atomic uint64_t error_offset;
    _Atomic int submit_error, reap_error; /* Each happens once. */
    _Atomic unsigned queued;              /* Ios that it holds now. */
} device;

/* Resets the device to good behaviour. */
ferry_engine *make_faulty_engine(const ferry_engine_options *options, uint64_t seed);

/* Wait until the stalled device holds this many ios. */
void await_queued(unsigned count);

#endif
