/* What the calls on an optimizer have in common. */
#ifndef FERRY_OPTIM_ADAMW_H
#define FERRY_OPTIM_ADAMW_H

#include <stdatomic.h>

#include "optim/kernels/dispatch.h"
#include "optim/pipeline.h"

struct ferry_adamw {
    ferry_pipeline pipeline;
    const ferry_kernel *kernel;
    unsigned threads;
    int64_t reserved_bytes;
    _Atomic bool is_busy;
    bool is_damaged;
};

/* One call of the fetch hook never crosses a multiple of this, within its parameter. */
#define FERRY_ADAMW_FETCH_BOUNDARY ((uint64_t)1 << 21)

/* As ferry_adamw_add(), with the state in the encoding of this name. */
int ferry_adamw_add_encoded(ferry_adamw *adamw, const uint64_t *elements, size_t count,
                            ferry_float_type type, unsigned flags, const char *encoding);

/* Refuses what ferry_adamw_step() would, and changes nothing. */
int ferry_adamw_check_step(ferry_adamw *adamw, const ferry_adamw_update *updates, size_t count,
                           const ferry_adamw_hooks *hooks);

/*
 * As ferry_adamw_read() or ferry_adamw_write(). Masters that are kept as remainders need the type
 * of each range's parameter, and to be read they need its weights in the range's memory.
 */
int ferry_adamw_copy(ferry_adamw *adamw, const ferry_adamw_range *ranges,
                     const ferry_float_type *weight_types, size_t count, bool inward,
                     const ferry_adamw_hooks *hooks);

/* Take the optimizer for one call. If this gives 0, end with ferry_adamw_leave(). */
int ferry_adamw_enter(ferry_adamw *adamw);

/* Returns rc. */
int ferry_adamw_leave(ferry_adamw *adamw, int rc);

/* The parts that a step with this type and these flags uses, or -EINVAL. */
int ferry_adamw_parts_for(ferry_float_type type, unsigned flags);

int ferry_adamw_check_parameter(const ferry_adamw *adamw, size_t parameter);

/* Run a pass on sound state. One that writes and fails leaves the state damaged. */
int ferry_adamw_run(ferry_adamw *adamw, const ferry_pass *pass);

#endif
