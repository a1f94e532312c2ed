#include "optim/encoding.h"

#include <string.h>

#include "base/arithmetic.h"
#include "optim/kernels/dispatch.h"

/* State is decoded this much at a time, so that its floats stay in the first-level cache. */
#define TILE_ELEMENTS 1024
#define LINE_ELEMENTS (64 / sizeof(float))

/* The formats are in the order of ferry_adamw_part. */
static const ferry_encoding encodings[] = {
    {"float32",
     LINE_ELEMENTS,
     {FERRY_FORMAT_FLOAT32, FERRY_FORMAT_FLOAT32, FERRY_FORMAT_FLOAT32, FERRY_FORMAT_FLOAT32}},
    {"float32 with remainders",
     FERRY_BLOCK_ELEMENTS,
     {FERRY_FORMAT_FLOAT32, FERRY_FORMAT_FLOAT32, FERRY_FORMAT_FLOAT32, FERRY_FORMAT_REMAINDER_16}},
    {"bfloat16",
     FERRY_BLOCK_ELEMENTS,
     {FERRY_FORMAT_BFLOAT16, FERRY_FORMAT_BFLOAT16, FERRY_FORMAT_BFLOAT16,
      FERRY_FORMAT_REMAINDER_16}},
    {"int8",
     FERRY_BLOCK_ELEMENTS,
     {FERRY_FORMAT_SIGNED_8, FERRY_FORMAT_UNSIGNED_8, FERRY_FORMAT_UNSIGNED_8,
      FERRY_FORMAT_REMAINDER_8}},
};

const ferry_encoding *ferry_encoding_named(const char *name)
{
    for (size_t i = 0; i < sizeof encodings / sizeof *encodings; i++)
        if (strcmp(encodings[i].name, name) == 0)
            return &encodings[i];
    return NULL;
}

static uint32_t seed_for(uint64_t step, unsigned part)
{
    uint64_t x = (step * FERRY_ADAMW_PARTS + part) * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 32) * 0x9e3779b97f4a7c15U;
    return x >> 32;
}

/* A block's padding is decoded and encoded too. It holds zeros, which never set its scale. */
static void update_tile(const ferry_kernel *kernel, const ferry_encoded_run *run, size_t skipped,
                        size_t count)
{
    _Alignas(64) float tiles[FERRY_ADAMW_PARTS][TILE_ELEMENTS];
    const ferry_format *formats = run->encoding->formats;
    const size_t padded = ferry_align_up(count, FERRY_BLOCK_ELEMENTS);
    const ferry_float_type type = run->plain.value_type;
    char *values = (char *)run->plain.values + skipped * ferry_float_size(type);
    float *masters = tiles[FERRY_ADAMW_MASTER_WEIGHT];
    const bool has_remainders = run->stored[FERRY_ADAMW_MASTER_WEIGHT] &&
                                ferry_format_is_remainder(formats[FERRY_ADAMW_MASTER_WEIGHT]);
    if (has_remainders) {
        ferry_kernel_cast(kernel,
                          &(ferry_kernel_casting){values, masters, type, FERRY_FLOAT32, count});
        memset(masters + count, 0, (padded - count) * sizeof(float));
    }

    ferry_kernel_run plain = run->plain;
    plain.count = count;
    plain.values = values;
    plain.gradient = (const char *)plain.gradient + skipped * ferry_float_size(plain.gradient_type);
    ferry_blocks blocks[FERRY_ADAMW_PARTS] = {0};
    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++) {
        if (!run->stored[part])
            continue;
        void *stored = (char *)run->stored[part] + ferry_format_bytes(formats[part], skipped);
        if (formats[part] == FERRY_FORMAT_FLOAT32) {
            plain.state[part] = stored;
            continue;
        }
        const uint32_t seed = seed_for(run->step, part) + (uint32_t)(run->first + skipped);
        blocks[part] = (ferry_blocks){stored, tiles[part], padded, type, true, seed};
        kernel->codecs[formats[part]].decode(&blocks[part]);
        plain.state[part] = tiles[part];
    }
    if (has_remainders) {
        /* The weights follow from the masters only once those have been rounded. */
        plain.values = masters;
        plain.value_type = FERRY_FLOAT32;
        plain.state[FERRY_ADAMW_MASTER_WEIGHT] = NULL;
    }
    ferry_kernel_apply(kernel, &plain);

    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++)
        if (blocks[part].stored)
            kernel->codecs[formats[part]].encode(&blocks[part]);
    if (has_remainders)
        ferry_kernel_cast(kernel,
                          &(ferry_kernel_casting){masters, values, FERRY_FLOAT32, type, count});
}

void ferry_encoded_update(const ferry_kernel *kernel, const ferry_encoded_run *run)
{
    for (size_t done = 0; done < run->plain.count; done += TILE_ELEMENTS)
        update_tile(kernel, run, done, ferry_min(TILE_ELEMENTS, run->plain.count - done));
}

/* A remainder does not depend on its neighbours, and their weights are not at hand. */
static void write_remainders(const ferry_codec *codec, const ferry_encoded_range *range,
                             ferry_blocks blocks, size_t skipped, size_t count)
{
    uint16_t encoded[TILE_ELEMENTS];
    char *stored = blocks.stored;
    blocks.stored = encoded;
    codec->encode(&blocks);
    const size_t offset = ferry_format_bytes(range->format, skipped);
    memcpy(stored + offset, (char *)encoded + offset, ferry_format_bytes(range->format, count));
}

/* The elements from `at` on, which all lie in one tile. */
static void copy_tile(const ferry_codec *codec, const ferry_encoded_range *range, size_t at,
                      size_t count, bool inward)
{
    _Alignas(64) float tile[TILE_ELEMENTS];
    const size_t skipped = at % FERRY_BLOCK_ELEMENTS, size = count * sizeof(float);
    const ferry_blocks blocks = {.stored = (char *)range->stored +
                                           ferry_format_bytes(range->format, at - skipped),
                                 .floats = tile,
                                 .count = ferry_align_up(skipped + count, FERRY_BLOCK_ELEMENTS),
                                 .weight_type = range->weight_type};
    float *floats = range->floats + (at - range->first);
    const bool is_remainder = ferry_format_is_remainder(range->format);
    if (is_remainder) {
        memset(tile, 0, blocks.count * sizeof(float));
        memcpy(tile + skipped, floats, size);
    }
    if (!inward) {
        codec->decode(&blocks);
        memcpy(floats, tile + skipped, size);
    } else if (is_remainder) {
        write_remainders(codec, range, blocks, skipped, count);
    } else {
        if (count < blocks.count)
            codec->decode(&blocks);
        memcpy(tile + skipped, floats, size);
        codec->encode(&blocks);
    }
}

void ferry_encoded_copy(const ferry_kernel *kernel, const ferry_encoded_range *range, bool inward)
{
    if (range->format == FERRY_FORMAT_FLOAT32) {
        float *ours = (float *)range->stored + range->first;
        memcpy(inward ? ours : range->floats, inward ? range->floats : ours,
               range->count * sizeof(float));
        return;
    }
    for (size_t at = range->first, end = at + range->count; at < end;) {
        const size_t count = ferry_min(end - at, TILE_ELEMENTS - at % TILE_ELEMENTS);
        copy_tile(&kernel->codecs[range->format], range, at, count, inward);
        at += count;
    }
}
