/* The ways to keep a parameter's state, and updating or copying state that is kept in one. */
#ifndef FERRY_OPTIM_ENCODING_H
#define FERRY_OPTIM_ENCODING_H

#include "optim/kernels/kernel.h"

typedef struct ferry_encoding {
    const char *name;
    size_t alignment; /* In elements, of where a parameter starts. */
    ferry_format formats[FERRY_ADAMW_PARTS];
} ferry_encoding;

/* NULL if there is none. */
const ferry_encoding *ferry_encoding_named(const char *name);

/* A run of one parameter's elements that starts on a block. */
typedef struct ferry_encoded_run {
    const ferry_encoding *encoding;
    void *stored[FERRY_ADAMW_PARTS]; /* NULL for a part that is not used. */
    uint64_t first, step;            /* They alone decide the rounding, so runs can be repeated. */
    ferry_kernel_run plain;          /* But for its state. */
} ferry_encoded_run;

void ferry_encoded_update(const ferry_kernel *kernel, const ferry_encoded_run *run);

/* Any elements of a part. To read a remainder, put the weights in `floats`. */
typedef struct ferry_encoded_range {
    ferry_format format;
    void *stored; /* Its element 0, which starts a block. */
    size_t first, count;
    float *floats;
    ferry_float_type weight_type;
} ferry_encoded_range;

void ferry_encoded_copy(const ferry_kernel *kernel, const ferry_encoded_range *range, bool inward);

#endif
