/*
 * Between floats and the formats. A kernel includes this once it has defined what loop.h
 * needs, and:
 *
 *   words, bytes                     vectors of as many uint32_t, and of as many 8-bit values
 *   from_bytes(b)                    without a sign
 *   low_bytes(w), low_halves(w)      of words that fit
 *   at_least(a, b), at_most(a, b)    of words, taken as signed
 */
#include "optim/kernels/loop.h"

typedef int32_t integers __attribute__((vector_size(sizeof(words))));

#define SIGN 0x80000000U
#define INFINITE 0x7f800000U
#define QUIET_NAN 0x7fc00000U
/* The bits of a float32 that the 8-bit floats drop. */
#define DROPPED 20
#define GOLDEN 0x9e3779b9U

INLINE words all(uint32_t x)
{
    return (words){0} + x;
}

INLINE words bits_of(floats x)
{
    words bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE floats from_bits(words bits)
{
    floats x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Comparisons give masks, and take words as signed. */
INLINE words is_less(words a, words b)
{
    return (words)((integers)a < (integers)b);
}

INLINE words is_equal(words a, uint32_t b)
{
    return (words)(a == all(b));
}

INLINE words choose(words mask, words yes, words no)
{
    return (mask & yes) | (~mask & no);
}

INLINE words shift_signed(words x, int count)
{
    return (words)((integers)x >> count);
}

INLINE words load_bytes(const void *array, size_t index)
{
    bytes b = {0};
    memcpy(&b, (const char *)array + index, LANES);
    return from_bytes(b);
}

INLINE void store_bytes(void *array, size_t index, words x)
{
    const bytes b = low_bytes(x);
    memcpy((char *)array + index, &b, LANES);
}

INLINE void store_halves(void *array, size_t index, words x)
{
    const halves h = low_halves(x);
    memcpy((char *)array + 2 * index, &h, sizeof h);
}

INLINE uint32_t largest(words x)
{
    uint32_t top = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        top = x[lane] > top ? x[lane] : top;
    return top;
}

/*
 * Fractions of a unit, out of 2^32, to add before rounding down. A block draws one, and its
 * elements are spaced from that by the golden ratio. So each is as random as the draw.
 */
typedef struct dither {
    words next;
    uint32_t stride;
} dither;

INLINE dither dither_at(const ferry_blocks *blocks, size_t first)
{
    static const uint32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    uint32_t x = blocks->seed + (uint32_t)first;
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    if (!blocks->is_stochastic)
        return (dither){all(1U << 31), 0};
    return (dither){bits_of(load(lanes, 0)) * GOLDEN + (x ^ x >> 16), (uint32_t)LANES * GOLDEN};
}

INLINE words draw(dither *from)
{
    const words fractions = from->next;
    from->next += from->stride;
    return fractions;
}

/* A magnitude without its low bits. What is finite stays so, and so does a NaN. */
INLINE words shorten(words bits, words fraction, int dropped)
{
    const words magnitude = bits & ~SIGN;
    const words rounded = at_most(magnitude + (fraction >> (32 - dropped)), all(INFINITE - 1));
    const words is_nan = is_less(all(INFINITE), magnitude);
    const words special = (is_equal(magnitude, INFINITE) & INFINITE) | (is_nan & QUIET_NAN);
    return at_least(rounded, special) >> dropped;
}

TARGET static void decode_bfloat16(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    for (size_t i = 0; i < b.count; i += LANES)
        store(b.floats, i, load_as(b.stored, i, FERRY_BFLOAT16));
}

TARGET static void encode_bfloat16(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    for (size_t first = 0; first < b.count; first += FERRY_BLOCK_ELEMENTS) {
        dither fractions = dither_at(&b, first);
        for (size_t i = first; i < first + FERRY_BLOCK_ELEMENTS; i += LANES) {
            const words bits = bits_of(load(b.floats, i));
            store_halves(b.stored, i, (bits & SIGN) >> 16 | shorten(bits, draw(&fractions), 16));
        }
    }
}

/*
 * `last` is the highest code, which is NaN. Infinity comes before it. Those two take half of
 * the work, so each direction first goes without them, and finds out whether it could.
 */
INLINE bool decode_8_as(const ferry_blocks b, uint32_t last, bool is_finite)
{
    const bool is_signed = last == INT8_MAX;
    const char *block = b.stored;
    words tops = all(0);
    for (size_t first = 0; first < b.count; first += FERRY_BLOCK_ELEMENTS) {
        uint16_t scale;
        memcpy(&scale, block + FERRY_BLOCK_ELEMENTS, sizeof scale);
        UNROLLED
        for (size_t i = 0; i < FERRY_BLOCK_ELEMENTS; i += LANES) {
            const words byte = load_bytes(block, i), code = is_signed ? byte & last : byte;
            /* Code 0 gives zero. Any other is the larger when it is shifted. */
            words bits = at_most(code + scale, code << DROPPED) << DROPPED;
            if (!is_finite) {
                bits = choose(is_equal(code, last - 1), all(INFINITE), bits);
                bits |= is_equal(code, last) & QUIET_NAN;
            }
            if (is_signed)
                bits |= byte << 24 & SIGN;
            store(b.floats, first + i, from_bits(bits));
            tops = at_least(tops, code);
        }
        block += FERRY_BLOCK_ELEMENTS + sizeof scale;
    }
    return largest(tops) < last - 1;
}

INLINE void decode_8(const ferry_blocks b, uint32_t last)
{
    if (!decode_8_as(b, last, true))
        decode_8_as(b, last, false);
}

INLINE bool encode_8_as(const ferry_blocks *b, size_t first, uint32_t last, bool is_finite)
{
    const bool is_signed = last == INT8_MAX;
    words levels[FERRY_BLOCK_ELEMENTS / LANES], tops = all(0);
    dither fractions = dither_at(b, first);
    UNROLLED
    for (size_t i = 0; i < FERRY_BLOCK_ELEMENTS; i += LANES) {
        const words bits = bits_of(load(b->floats, first + i)), fraction = draw(&fractions);
        const words level = levels[i / LANES] =
            is_finite ? ((bits & ~SIGN) + (fraction >> (32 - DROPPED))) >> DROPPED
                      : shorten(bits, fraction, DROPPED);
        tops = at_least(tops, is_finite ? level : level & is_less(level, all(INFINITE >> DROPPED)));
    }
    const uint32_t top = largest(tops);
    if (top >= INFINITE >> DROPPED)
        return false;
    const uint16_t scale = top > last - 2 ? top - (last - 2) : 0;

    char *block = (char *)b->stored + ferry_format_bytes(FERRY_FORMAT_SIGNED_8, first);
    UNROLLED
    for (size_t i = 0; i < FERRY_BLOCK_ELEMENTS; i += LANES) {
        const words level = levels[i / LANES];
        words code = at_least(level - scale, is_signed ? all(0) : at_most(level, all(1)));
        /* A level that is not finite is above the top, by one at least. A mask is -1. */
        if (!is_finite)
            code = at_most(code, all(last - 1)) - is_equal(level, QUIET_NAN >> DROPPED);
        if (is_signed)
            code |= bits_of(load(b->floats, first + i)) >> 24 & 0x80;
        store_bytes(block, i, code);
    }
    memcpy(block + FERRY_BLOCK_ELEMENTS, &scale, sizeof scale);
    return true;
}

INLINE void encode_8(const ferry_blocks b, uint32_t last)
{
    for (size_t first = 0; first < b.count; first += FERRY_BLOCK_ELEMENTS)
        if (!encode_8_as(&b, first, last, true))
            encode_8_as(&b, first, last, false);
}

TARGET static void decode_signed_8(const ferry_blocks *blocks)
{
    decode_8(*blocks, INT8_MAX);
}

TARGET static void encode_signed_8(const ferry_blocks *blocks)
{
    encode_8(*blocks, INT8_MAX);
}

TARGET static void decode_unsigned_8(const ferry_blocks *blocks)
{
    decode_8(*blocks, UINT8_MAX);
}

TARGET static void encode_unsigned_8(const ferry_blocks *blocks)
{
    encode_8(*blocks, UINT8_MAX);
}

INLINE floats weight_of(floats master, ferry_float_type type)
{
    return type == FERRY_FLOAT32 ? master : widen(narrow(master, type), type);
}

/* The weight may have been changed. Then the remainder counts only if it rounds away again. */
INLINE void add_remainder(const ferry_blocks *b, size_t index, words remainder)
{
    const floats weight = load(b->floats, index);
    const floats master = from_bits(bits_of(weight) + remainder);
    store(b->floats, index,
          choose_if_equal(weight_of(master, b->weight_type), weight, master, weight));
}

INLINE words remainder_of(floats master, ferry_float_type type)
{
    const words bits = bits_of(master), is_finite = is_less(bits & ~SIGN, all(INFINITE));
    if (type == FERRY_BFLOAT16) /* As below, without the work for NaNs. */
        return is_finite & (bits - ((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U));
    return is_finite & (bits - bits_of(weight_of(master, type)));
}

TARGET static void decode_remainder_16(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    for (size_t i = 0; i < b.count; i += LANES)
        add_remainder(&b, i, shift_signed(bits_of(load_as(b.stored, i, FERRY_BFLOAT16)), 16));
}

TARGET static void encode_remainder_16(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    for (size_t i = 0; i < b.count; i += LANES) {
        const words remainder = remainder_of(load(b.floats, i), b.weight_type);
        store_halves(b.stored, i,
                     at_most(at_least(remainder, all(INT16_MIN)), all(INT16_MAX)) & UINT16_MAX);
    }
}

TARGET static void decode_remainder_8(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    UNROLLED
    for (size_t i = 0; i < b.count; i += LANES) {
        const words remainder = shift_signed(load_bytes(b.stored, i) << 24, 16);
        if (b.weight_type != FERRY_BFLOAT16) {
            add_remainder(&b, i, remainder);
            continue;
        }
        /* It is under half a unit, so it rounds away unless it makes a NaN. */
        const floats weight = load(b.floats, i), master = from_bits(bits_of(weight) + remainder);
        store(b.floats, i, choose_if_equal(master, master, master, weight));
    }
}

/* Drop 8 bits. A tie can't be stored, and always moving it back would hold small updates there. */
INLINE words round_master(words bits, words fraction)
{
    const words rounded = (bits + (fraction >> 24)) & ~0xffU;
    return rounded + (is_equal(rounded & 0xffff, 0x8000) & ((fraction >> 14 & 0x200) - 0x100));
}

INLINE void encode_any_remainders(const ferry_blocks *b, size_t first)
{
    dither fractions = dither_at(b, first);
    for (size_t i = first; i < first + FERRY_BLOCK_ELEMENTS; i += LANES) {
        words bits = bits_of(load(b->floats, i));
        if (b->is_stochastic) {
            const words is_finite = is_less(bits & ~SIGN, all(INFINITE));
            bits = choose(is_finite, round_master(bits, draw(&fractions)), bits);
            store(b->floats, i, from_bits(bits));
        }
        const words units = shift_signed(remainder_of(from_bits(bits), b->weight_type) + 0x80, 8);
        store_bytes(b->stored, i,
                    at_most(at_least(units, all(-INT8_MAX)), all(INT8_MAX)) & UINT8_MAX);
    }
}

/* Once a step has rounded a bfloat16's finite master, its second byte is the remainder. */
INLINE bool encode_usual_remainders(const ferry_blocks *b, size_t first)
{
    if (!b->is_stochastic || b->weight_type != FERRY_BFLOAT16)
        return false;
    float *masters = b->floats + first;
    words tops = all(0);
    UNROLLED
    for (size_t i = 0; i < FERRY_BLOCK_ELEMENTS; i += LANES)
        tops = at_least(tops, bits_of(load(masters, i)) & ~SIGN);
    if (largest(tops) >= INFINITE)
        return false;

    dither fractions = dither_at(b, first);
    UNROLLED
    for (size_t i = 0; i < FERRY_BLOCK_ELEMENTS; i += LANES) {
        const words bits = round_master(bits_of(load(masters, i)), draw(&fractions));
        store(masters, i, from_bits(bits));
        store_bytes(b->stored, first + i, bits >> 8 & UINT8_MAX);
    }
    return true;
}

TARGET static void encode_remainder_8(const ferry_blocks *shared)
{
    const ferry_blocks b = *shared;
    for (size_t first = 0; first < b.count; first += FERRY_BLOCK_ELEMENTS)
        if (!encode_usual_remainders(&b, first))
            encode_any_remainders(&b, first);
}

static const ferry_codec codecs[FERRY_FORMATS] = {
    [FERRY_FORMAT_BFLOAT16] = {decode_bfloat16, encode_bfloat16},
    [FERRY_FORMAT_SIGNED_8] = {decode_signed_8, encode_signed_8},
    [FERRY_FORMAT_UNSIGNED_8] = {decode_unsigned_8, encode_unsigned_8},
    [FERRY_FORMAT_REMAINDER_16] = {decode_remainder_16, encode_remainder_16},
    [FERRY_FORMAT_REMAINDER_8] = {decode_remainder_8, encode_remainder_8},
};
