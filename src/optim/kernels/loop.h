/*
 * The update loop, for a kernel that has defined:
 *
 *   TARGET                             the attribute that enables its instructions
 *   floats, halves                     a vector of float32, and one of as many 16-bit values
 *   root(x), larger(a, b)              larger gives b unless a > b
 *   choose_if_equal(a, b, yes, no)
 *   from_bfloat16(h), to_bfloat16(x)   rounding is to nearest, ties to even
 *   from_float16(h), to_float16(x)
 */
#include <string.h>

/* A fused multiply-add rounds differently, and not every processor has one. */
#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#define LANES (sizeof(floats) / 4)
#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

TARGET static inline floats load(const void *array, size_t index)
{
    floats x;
    memcpy(&x, (const char *)array + 4 * index, sizeof x);
    return x;
}

TARGET static inline void store(void *array, size_t index, floats x)
{
    memcpy((char *)array + 4 * index, &x, sizeof x);
}

TARGET static inline floats widen(halves h, ferry_float_type type)
{
    return type == FERRY_BFLOAT16 ? from_bfloat16(h) : from_float16(h);
}

TARGET static inline halves narrow(floats x, ferry_float_type type)
{
    return type == FERRY_BFLOAT16 ? to_bfloat16(x) : to_float16(x);
}

TARGET static inline floats load_as(const void *array, size_t index, ferry_float_type type)
{
    if (type == FERRY_FLOAT32)
        return load(array, index);
    halves h;
    memcpy(&h, (const char *)array + 2 * index, sizeof h);
    return widen(h, type);
}

TARGET static inline void store_as(void *array, size_t index, floats x, ferry_float_type type)
{
    if (type == FERRY_FLOAT32) {
        store(array, index, x);
        return;
    }
    const halves h = narrow(x, type);
    memcpy((char *)array + 2 * index, &h, sizeof h);
}

INLINE size_t cast_as(const ferry_kernel_casting c, size_t first, ferry_float_type from_type,
                      ferry_float_type to_type)
{
    size_t i = first;
    for (; c.count - i >= LANES; i += LANES)
        store_as(c.to, i, load_as(c.from, i, from_type), to_type);
    return i;
}

/* The usual types get loops of their own, with no branches in them. */
TARGET static size_t cast(const ferry_kernel_casting *c, size_t first)
{
    if (c->from_type == FERRY_BFLOAT16 && c->to_type == FERRY_FLOAT32)
        return cast_as(*c, first, FERRY_BFLOAT16, FERRY_FLOAT32);
    if (c->from_type == FERRY_FLOAT32 && c->to_type == FERRY_BFLOAT16)
        return cast_as(*c, first, FERRY_FLOAT32, FERRY_BFLOAT16);
    return cast_as(*c, first, c->from_type, c->to_type);
}

TARGET static size_t update(const ferry_kernel_run *shared, size_t first)
{
    /* A copy, which the compiler knows that no store can change. */
    const ferry_kernel_run run = *shared;
    const ferry_coefficients c = run.coefficients;
    float *const means = run.state[FERRY_ADAMW_EXP_AVG];
    float *const squares = run.state[FERRY_ADAMW_EXP_AVG_SQ];
    float *const peaks = run.state[FERRY_ADAMW_MAX_EXP_AVG_SQ];
    float *const masters = run.state[FERRY_ADAMW_MASTER_WEIGHT];

    size_t i = first;
    for (; run.count - i >= LANES; i += LANES) {
        const floats gradient = load_as(run.gradient, i, run.gradient_type) * c.gradient_factor;
        const floats mean = load(means, i) * c.beta1 + gradient * c.rest_of_beta1;
        floats square = load(squares, i) * c.beta2 + gradient * c.rest_of_beta2 * gradient;
        store(means, i, mean);
        store(squares, i, square);
        if (peaks) {
            square = larger(load(peaks, i), square);
            store(peaks, i, square);
        }

        floats weight = load_as(run.values, i, run.value_type);
        if (masters) {
            /* A master that does not round to the weight is new, or the weight was changed. */
            const floats master = load(masters, i);
            const floats rounded = widen(narrow(master, run.value_type), run.value_type);
            weight = choose_if_equal(rounded, weight, master, weight);
        }
        weight =
            weight * c.decay - mean * c.step_size / (root(square) * c.root_correction + c.epsilon);
        if (masters)
            store(masters, i, weight);
        store_as(run.values, i, weight, run.value_type);
    }
    return i;
}
