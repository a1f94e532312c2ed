#include "memory/cast.h"

#include <math.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/floats.h"

/* Items pass through floats, this many at a time. A fixed count lets the loops be vectorized. */
enum { BLOCK = 1024, BYTE_VALUES = 256 };

typedef union block {
    uint8_t bytes[BLOCK];
    uint16_t halves[BLOCK];
    float floats[BLOCK];
    double doubles[BLOCK];
} block;

/* The rows of formats. */
enum { F64, F32, BF16, F16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E8M0, FORMAT_COUNT };

static const struct format {
    const char *name;
    size_t size;
    int fraction_bits, bias; /* Of the signed 8-bit ones. */
} formats[FORMAT_COUNT] = {
    {"F64", 8, 0, 0},         {"F32", 4, 0, 0},          {"BF16", 2, 0, 0},
    {"F16", 2, 0, 0},         {"F8_E4M3", 1, 3, 7},      {"F8_E5M2", 1, 2, 15},
    {"F8_E4M3FNUZ", 1, 3, 8}, {"F8_E5M2FNUZ", 1, 2, 16}, {"F8_E8M0", 1, 0, 0},
};

static size_t find_format(const char *name)
{
    size_t row = 0;
    while (row < FORMAT_COUNT && strcmp(formats[row].name, name) != 0)
        row++;
    return row;
}

static float power_of_two(int exponent)
{
    return exponent == -127 ? 0x1p-127F : ferry_from_bits((uint32_t)(exponent + 127) << 23);
}

static float from_byte(size_t format, unsigned byte)
{
    if (format == E8M0)
        return byte == 0xFF ? NAN : power_of_two((int)byte - 127);
    if (format == E5M2)
        return ferry_from_float16((uint16_t)(byte << 8));
    if (format == E4M3 ? (byte & 0x7F) == 0x7F : byte == 0x80)
        return NAN;
    const int bits = formats[format].fraction_bits, exponent = (int)(byte & 0x7F) >> bits;
    const unsigned significand = (byte & ((1U << bits) - 1)) | (exponent ? 1U << bits : 0);
    const float magnitude =
        (float)significand * power_of_two((exponent ? exponent : 1) - formats[format].bias - bits);
    return byte & 0x80 ? -magnitude : magnitude;
}

/* Toward zero, with the last bit set if any was lost, so that rounding again is rounding once. */
static float round_to_odd(double value)
{
    const float nearest = (float)value;
    if (nearest == value || isnan(value))
        return nearest;
    return ferry_from_bits((ferry_bits_of(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

static void to_floats(float *restrict out, const block *restrict in, size_t format,
                      const float *restrict byte_values)
{
    if (format == F64)
        for (size_t i = 0; i < BLOCK; i++)
            out[i] = round_to_odd(in->doubles[i]);
    else if (format == F32)
        for (size_t i = 0; i < BLOCK; i++)
            out[i] = in->floats[i];
    else if (format == BF16)
        for (size_t i = 0; i < BLOCK; i++)
            out[i] = ferry_from_bfloat16(in->halves[i]);
    else if (format == F16)
        for (size_t i = 0; i < BLOCK; i++)
            out[i] = ferry_from_float16(in->halves[i]);
    else
        for (size_t i = 0; i < BLOCK; i++)
            out[i] = byte_values[in->bytes[i]];
}

static unsigned count_infinite_floats(const float *in)
{
    unsigned count = 0;
    for (size_t i = 0; i < BLOCK; i++)
        count += (ferry_bits_of(in[i]) & 0x7FFFFFFF) == 0x7F800000;
    return count;
}

static unsigned count_infinite(const block *in, size_t format)
{
    unsigned count = 0;
    const uint16_t infinity = format == F16 ? 0x7C00 : 0x7F80;
    if (format == F32)
        return count_infinite_floats(in->floats);
    if (format == F64)
        for (size_t i = 0; i < BLOCK; i++)
            count += fabs(in->doubles[i]) == INFINITY;
    else
        for (size_t i = 0; i < BLOCK; i++)
            count += (in->halves[i] & 0x7FFF) == infinity;
    return count;
}

static void from_floats(block *restrict out, size_t format, const float *restrict in)
{
    if (format == F64)
        for (size_t i = 0; i < BLOCK; i++)
            out->doubles[i] = in[i];
    else if (format == F32)
        for (size_t i = 0; i < BLOCK; i++)
            out->floats[i] = in[i];
    else if (format == BF16)
        for (size_t i = 0; i < BLOCK; i++)
            out->halves[i] = ferry_to_bfloat16(in[i]);
    else
        for (size_t i = 0; i < BLOCK; i++)
            out->halves[i] = ferry_to_float16(in[i]);
}

int64_t ferry_cast(void *into, size_t into_size, const char *into_dtype, const void *source,
                   size_t size, const char *dtype)
{
    const size_t to = find_format(into_dtype), from = find_format(dtype);
    if (to > F16 || from == FORMAT_COUNT || from == to)
        return ferry_argument_error(-EINVAL, NULL, "cannot cast %s to %s", dtype, into_dtype);
    const size_t in_item = formats[from].size, out_item = formats[to].size, count = size / in_item;
    if (size % in_item || into_size != count * out_item)
        return ferry_argument_error(-EINVAL, NULL, "%zu bytes of %s are not %zu bytes of %s", size,
                                    dtype, into_size, into_dtype);
    float byte_values[BYTE_VALUES] = {0}, floats[BLOCK];
    for (unsigned byte = 0; in_item == 1 && byte < BYTE_VALUES; byte++)
        byte_values[byte] = from_byte(from, byte);

    int64_t overflows = 0;
    block in, out;
    for (size_t done = 0; done < count; done += BLOCK) {
        const size_t next = ferry_min(BLOCK, count - done);
        if (next < BLOCK)
            memset(&in, 0, sizeof in);
        memcpy(&in, (const char *)source + done * in_item, next * in_item);
        to_floats(floats, &in, from, byte_values);
        if (from == F64 && to == F32)
            for (size_t i = 0; i < BLOCK; i++)
                out.floats[i] = (float)in.doubles[i];
        else
            from_floats(&out, to, floats);
        overflows += count_infinite(&out, to) - count_infinite_floats(floats);
        memcpy((char *)into + done * out_item, &out, next * out_item);
    }
    return overflows;
}
