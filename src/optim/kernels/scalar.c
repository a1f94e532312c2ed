/* One element at a time: the reference for the other kernels, and the end of each of their runs. */
#include <string.h>

#include "optim/kernels/kernel.h"
#include "optim/kernels/square_root.h"

#define TARGET
typedef float floats;
typedef uint16_t halves;

static inline uint32_t bits_of(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float from_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Drop the low bits, rounding to nearest and ties to even. */
static inline uint32_t shift_rounding(uint32_t bits, unsigned shift)
{
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline floats root(floats x)
{
    return ferry_square_root(x);
}

static inline floats larger(floats a, floats b)
{
    return a > b ? a : b;
}

static inline floats choose_if_equal(floats a, floats b, floats yes, floats no)
{
    return a == b ? yes : no;
}

static inline floats from_bfloat16(halves h)
{
    return from_bits((uint32_t)h << 16);
}

static inline halves to_bfloat16(floats x)
{
    return __builtin_isnan(x) ? 0x7fc0 : shift_rounding(bits_of(x), 16);
}

/* The difference between float32's exponent bias and float16's, in float32's exponent field. */
#define REBIAS ((127U - 15) << 23)

static inline floats from_float16(halves h)
{
    const uint32_t sign = (h & 0x8000U) << 16, magnitude = h & 0x7fffU;
    if (magnitude >= 0x7c00)
        return from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x0400)
        return from_bits(sign | ((magnitude << 13) + REBIAS));
    return from_bits(sign | bits_of((float)magnitude * 0x1p-24F));
}

static inline halves to_float16(floats x)
{
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, bits = bits_of(x) & 0x7fffffff;
    const float magnitude = from_bits(bits);
    if (__builtin_isnan(x))
        return sign | 0x7e00;
    if (magnitude >= 0x1p16F)
        return sign | 0x7c00;
    if (magnitude >= 0x1p-14F)
        return sign | shift_rounding(bits - REBIAS, 13);
    /* Floats just above one half are 2^-24 apart, as float16's subnormals are. */
    return sign | (bits_of(magnitude + 0.5F) - bits_of(0.5F));
}

#include "optim/kernels/loop.h"

static bool runs_here(void)
{
    return true;
}

const ferry_kernel ferry_kernel_scalar = {"scalar", runs_here, update};
