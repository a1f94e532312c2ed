/* The processor's own square root. sqrtf() would bring in libm, only to set errno. */
#ifndef FERRY_OPTIM_KERNELS_SQUARE_ROOT_H
#define FERRY_OPTIM_KERNELS_SQUARE_ROOT_H

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

static inline float ferry_square_root(float x)
{
#if defined(__x86_64__)
    return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(x)));
#elif defined(__aarch64__)
    return vget_lane_f32(vsqrt_f32(vdup_n_f32(x)), 0);
#else
    return __builtin_sqrtf(x);
#endif
}

#endif
