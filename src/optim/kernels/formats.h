/* The forms that one part of the state can have on disk. In each, bytes of zero are zeros. */
#ifndef FERRY_OPTIM_KERNELS_FORMATS_H
#define FERRY_OPTIM_KERNELS_FORMATS_H

#include "tensorferry.h"

/* Formats are coded in blocks of this many elements, counted from a parameter's first. */
#define FERRY_BLOCK_ELEMENTS 128

/*
 * Each format is a set of float32 values, and encoding leaves a member as it is. So state that
 * goes out as float32 comes back with the same bits, in whatever pieces it is written.
 */
typedef enum ferry_format {
    FERRY_FORMAT_FLOAT32,
    FERRY_FORMAT_BFLOAT16,
    /*
     * Floats with three bits of fraction. A block has a byte for each, and then a 16-bit scale
     * that puts the highest code at its largest finite magnitude. Two more codes are infinity
     * and NaN. The signed form spans 2^15, and what is smaller becomes zero. The unsigned one
     * spans 2^31, and what is smaller is raised, because steps divide by it.
     */
    FERRY_FORMAT_SIGNED_8,
    FERRY_FORMAT_UNSIGNED_8,
    /*
     * A master weight, as the distance of its bits from those of the 16-bit weight that it rounds
     * to: in full, or in units of 256. A tie that rounds toward zero is moved one unit that way.
     */
    FERRY_FORMAT_REMAINDER_16,
    FERRY_FORMAT_REMAINDER_8,
    FERRY_FORMATS
} ferry_format;

/* Whole blocks, both as they are stored and as floats. */
typedef struct ferry_blocks {
    void *stored;
    /* To decode a remainder, put the weights here. Encoding one may round these too. */
    float *floats;
    size_t count; /* Of elements. */
    ferry_float_type weight_type;
    /*
     * Rounding to nearest would lose every change of under half a unit, which is all of a slow
     * average's. So a step rounds up or down by chance, drawn from the seed plus the index
     * of the block's first element.
     */
    bool is_stochastic;
    uint32_t seed;
} ferry_blocks;

typedef struct ferry_codec {
    void (*decode)(const ferry_blocks *blocks);
    void (*encode)(const ferry_blocks *blocks);
} ferry_codec;

/* The bytes of this many elements, which are whole blocks unless the format is float32. */
static inline uint64_t ferry_format_bytes(ferry_format format, uint64_t elements)
{
    static const uint8_t element_bytes[FERRY_FORMATS] = {
        [FERRY_FORMAT_FLOAT32] = 4,    [FERRY_FORMAT_BFLOAT16] = 2,
        [FERRY_FORMAT_SIGNED_8] = 1,   [FERRY_FORMAT_REMAINDER_16] = 2,
        [FERRY_FORMAT_UNSIGNED_8] = 1, [FERRY_FORMAT_REMAINDER_8] = 1};
    const bool is_scaled = format == FERRY_FORMAT_SIGNED_8 || format == FERRY_FORMAT_UNSIGNED_8;
    return elements * element_bytes[format] +
           (is_scaled ? elements / FERRY_BLOCK_ELEMENTS * sizeof(uint16_t) : 0);
}

static inline bool ferry_format_is_remainder(ferry_format format)
{
    return format == FERRY_FORMAT_REMAINDER_16 || format == FERRY_FORMAT_REMAINDER_8;
}

#endif
