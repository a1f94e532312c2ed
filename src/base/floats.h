/* Between float and the 16-bit floats, one number at a time. */
#ifndef FERRY_BASE_FLOATS_H
#define FERRY_BASE_FLOATS_H

#include <stdint.h>
#include <string.h>

static inline uint32_t ferry_bits_of(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float ferry_from_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Drop the low bits, rounding to nearest and ties to even. */
static inline uint32_t ferry_shift_rounding(uint32_t bits, unsigned shift)
{
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline float ferry_from_bfloat16(uint16_t h)
{
    return ferry_from_bits((uint32_t)h << 16);
}

static inline uint16_t ferry_to_bfloat16(float x)
{
    return __builtin_isnan(x) ? 0x7fc0 : ferry_shift_rounding(ferry_bits_of(x), 16);
}

/* The difference between float32's exponent bias and float16's, in float32's exponent field. */
#define FERRY_REBIAS ((127U - 15) << 23)

static inline float ferry_from_float16(uint16_t h)
{
    const uint32_t sign = (h & 0x8000U) << 16, magnitude = h & 0x7fffU;
    if (magnitude >= 0x7c00)
        return ferry_from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x0400)
        return ferry_from_bits(sign | ((magnitude << 13) + FERRY_REBIAS));
    return ferry_from_bits(sign | ferry_bits_of((float)magnitude * 0x1p-24F));
}

static inline uint16_t ferry_to_float16(float x)
{
    const uint32_t sign = ferry_bits_of(x) >> 16 & 0x8000, bits = ferry_bits_of(x) & 0x7fffffff;
    const float magnitude = ferry_from_bits(bits);
    if (__builtin_isnan(x))
        return sign | 0x7e00;
    if (magnitude >= 0x1p16F)
        return sign | 0x7c00;
    if (magnitude >= 0x1p-14F)
        return sign | ferry_shift_rounding(bits - FERRY_REBIAS, 13);
    /* Floats just above one half are 2^-24 apart, as float16's subnormals are. */
    return sign | (ferry_bits_of(magnitude + 0.5F) - ferry_bits_of(0.5F));
}

#endif
