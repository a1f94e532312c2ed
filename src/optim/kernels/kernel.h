/*
 * The AdamW update over one run of elements, once for each instruction set.
 *
 * Every kernel gives the same bits, so a run does not depend on the machine or on how its
 * parameters were cut up.
 */
#ifndef FERRY_OPTIM_KERNELS_KERNEL_H
#define FERRY_OPTIM_KERNELS_KERNEL_H

#include "optim/kernels/formats.h"

/* One parameter's settings for one step, in the form that the loop uses. */
typedef struct ferry_coefficients {
    float gradient_factor; /* Undoes loss scaling, and negates to maximize. */
    float decay;
    float beta1, rest_of_beta1;
    float beta2, rest_of_beta2;
    float root_correction; /* 1 / sqrt(1 - beta2^step) */
    float epsilon;
    float step_size; /* learning rate / (1 - beta1^step) */
} ferry_coefficients;

typedef struct ferry_kernel_run {
    size_t count;
    void *values;
    const void *gradient;
    ferry_float_type value_type, gradient_type;
    /* By ferry_adamw_part. The maximum is NULL without amsgrad, and the master for float32. */
    float *state[FERRY_ADAMW_PARTS];
    ferry_coefficients coefficients;
} ferry_kernel_run;

typedef struct ferry_kernel_casting {
    const void *from;
    void *to;
    ferry_float_type from_type, to_type;
    size_t count;
} ferry_kernel_casting;

typedef struct ferry_kernel {
    const char *name;
    bool (*runs_here)(void);
    /* Updates whole vectors from element `first` on, and returns where it stopped. */
    size_t (*update)(const ferry_kernel_run *run, size_t first);
    size_t (*cast)(const ferry_kernel_casting *casting, size_t first); /* Likewise. */
    const ferry_codec *codecs; /* By ferry_format. float32 has none. */
} ferry_kernel;

extern const ferry_kernel ferry_kernel_scalar, ferry_kernel_avx2, ferry_kernel_avx512,
    ferry_kernel_neon;

ferry_coefficients ferry_coefficients_of(const ferry_adamw_update *update);

static inline size_t ferry_float_size(ferry_float_type type)
{
    return type == FERRY_FLOAT32 ? 4 : 2;
}

#endif
