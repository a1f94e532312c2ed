/*
 * Compares the AdamW kernels with the scalar one, bit for bit. It needs only libc, so that
 * scripts/kernel-tests can build it for another architecture.
 *
 * Usage: compare [KERNEL]. Without a name, it takes every kernel that this processor has.
 */
#include <stdio.h>
#include <string.h>

#include "optim/encoding.h"
#include "optim/kernels/dispatch.h"

/* Room for every 16-bit pattern, and a tail that is not a whole vector. */
enum { MOST = 65536 + 13, VALUES = FERRY_ADAMW_PARTS, GRADIENT, ARRAYS };

typedef struct arrays {
    uint32_t words[ARRAYS][MOST + 1];
} arrays;

typedef enum filling { ORDINARY, ANY_BITS, TIES, FILLINGS } filling;

static arrays expected, actual;

static uint32_t random_word(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return state >> 32;
}

static void set_item(uint32_t *array, size_t index, uint32_t bits, ferry_float_type type)
{
    const uint16_t half = bits;
    const size_t size = ferry_float_size(type);
    memcpy((char *)array + index * size, size == 4 ? (const void *)&bits : &half, size);
}

/* An item's bits, with all NaNs made one: processors differ in which they give. */
static uint32_t get_item(const uint32_t *array, size_t index, ferry_float_type type)
{
    if (type == FERRY_FLOAT32)
        return (array[index] & 0x7fffffff) > 0x7f800000 ? UINT32_MAX : array[index];
    uint16_t half;
    memcpy(&half, (const char *)array + 2 * index, 2);
    return (half & 0x7fff) > (type == FERRY_BFLOAT16 ? 0x7f80 : 0x7c00) ? UINT32_MAX : half;
}

/* The bits of a positive number from 2^-7 to 2. */
static uint32_t ordinary(ferry_float_type type)
{
    const uint32_t bits = 0x3c000000 + random_word() % 0x04000000;
    if (type == FERRY_FLOAT16)
        return (bits >> 13) - (112 << 10);
    return type == FERRY_BFLOAT16 ? bits >> 16 : bits;
}

/* The float32 that is halfway between a 16-bit number and the next one from zero. */
static uint32_t halfway_above(uint16_t half, ferry_float_type type)
{
    if (type != FERRY_FLOAT16)
        return (uint32_t)half << 16 | 0x8000;
    const uint32_t sign = (half & 0x8000U) << 16, magnitude = half & 0x7fffU;
    if (magnitude >= 0x400)
        return sign | ((magnitude << 13 | 0x1000) + (112U << 23));
    const float subnormal = ((float)magnitude + 0.5F) * 0x1p-24F;
    uint32_t bits;
    memcpy(&bits, &subnormal, sizeof bits);
    return sign | bits;
}

static void fill(filling how, const ferry_float_type *types)
{
    for (int array = 0; array < ARRAYS; array++) {
        const bool is_square =
            array == FERRY_ADAMW_EXP_AVG_SQ || array == FERRY_ADAMW_MAX_EXP_AVG_SQ;
        const uint32_t sign = is_square ? 0 : 1U << (8 * ferry_float_size(types[array]) - 1);
        for (size_t i = 0; i <= MOST; i++) {
            uint32_t bits = ordinary(types[array]) | (random_word() & sign);
            if (how == ANY_BITS)
                bits = array == GRADIENT && sign == 0x8000 ? i : random_word();
            else if (how == TIES && array == VALUES && sign == 0x8000)
                bits = i;
            else if (how == TIES && array == FERRY_ADAMW_MASTER_WEIGHT)
                bits = halfway_above(i, types[VALUES]) + random_word() % 3 - 1;
            set_item(expected.words[array], i, bits, types[array]);
        }
    }
    actual = expected;
}

/* Starts at element 1, so that no array is aligned. */
static void apply(const ferry_kernel *kernel, arrays *on, const ferry_adamw_update *update,
                  size_t count)
{
    ferry_kernel_run run = {
        .count = count,
        .values = (char *)on->words[VALUES] + ferry_float_size(update->value_type),
        .gradient = (char *)on->words[GRADIENT] + ferry_float_size(update->gradient_type),
        .value_type = update->value_type,
        .gradient_type = update->gradient_type,
        .coefficients = ferry_coefficients_of(update)};
    for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
        run.state[part] = (float *)on->words[part] + 1;
    if (!(update->flags & FERRY_ADAMW_AMSGRAD))
        run.state[FERRY_ADAMW_MAX_EXP_AVG_SQ] = NULL;
    if (update->value_type == FERRY_FLOAT32)
        run.state[FERRY_ADAMW_MASTER_WEIGHT] = NULL;
    ferry_kernel_apply(kernel, &run);
}

static bool agrees_on(const ferry_kernel *kernel, ferry_adamw_update update, filling how)
{
    const ferry_float_type types[ARRAYS] = {
        [VALUES] = update.value_type, [GRADIENT] = update.gradient_type};
    fill(how, types);
    /* The weights stand still, so that what gets rounded is the ties themselves. */
    if (how == TIES)
        update.learning_rate = 0;
    const size_t counts[] = {MOST, MOST, 0, 1, 4, 7, 8, 16, 31, 33};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        update.step++;
        apply(&ferry_kernel_scalar, &expected, &update, counts[i]);
        apply(kernel, &actual, &update, counts[i]);
    }
    for (int array = 0; array < ARRAYS; array++)
        for (size_t i = 0; i <= MOST; i++) {
            const uint32_t want = get_item(expected.words[array], i, types[array]);
            const uint32_t got = get_item(actual.words[array], i, types[array]);
            if (got == want)
                continue;
            printf("%s: array %d, item %zu is %#x, not %#x (types %d, %d; flags %u; filling %d)\n",
                   kernel->name, array, i, got, want, update.value_type, update.gradient_type,
                   update.flags, how);
            return false;
        }
    return true;
}

/* Whole blocks, more than a tile, and a tail that is not a whole vector. */
enum { ENCODED = 11 * FERRY_BLOCK_ELEMENTS + 13, PADDED = 12 * FERRY_BLOCK_ELEMENTS };

typedef struct encoded_state {
    float stored[FERRY_ADAMW_PARTS][PADDED], decoded[FERRY_ADAMW_PARTS][ENCODED];
    uint32_t values[ENCODED];
} encoded_state;

/* Encode the arrays that fill() made, take some steps, and decode. */
static void run_encoded(const ferry_kernel *kernel, const ferry_encoding *encoding,
                        ferry_adamw_update update, encoded_state *state)
{
    memset(state, 0, sizeof *state);
    memcpy(state->values, expected.words[VALUES], sizeof state->values);
    ferry_encoded_run run = {.encoding = encoding,
                             .plain = {.count = ENCODED,
                                       .values = state->values,
                                       .gradient = expected.words[GRADIENT],
                                       .value_type = update.value_type,
                                       .gradient_type = update.gradient_type}};
    ferry_encoded_range ranges[FERRY_ADAMW_PARTS];
    for (int part = 0; part < FERRY_ADAMW_PARTS; part++) {
        memcpy(state->decoded[part], expected.words[part], sizeof state->decoded[part]);
        ranges[part] =
            (ferry_encoded_range){encoding->formats[part], state->stored[part], 3, ENCODED - 3,
                                  state->decoded[part],    update.value_type};
        ferry_encoded_copy(kernel, &ranges[part], true);
        if (part != FERRY_ADAMW_MASTER_WEIGHT || update.value_type != FERRY_FLOAT32)
            run.stored[part] = state->stored[part];
    }
    for (run.step = update.step = 1; run.step < 4; run.step = ++update.step) {
        run.plain.coefficients = ferry_coefficients_of(&update);
        ferry_encoded_update(kernel, &run);
    }
    ferry_kernel_cast(kernel, &(ferry_kernel_casting){
                                  (char *)state->values + 3 * ferry_float_size(update.value_type),
                                  state->decoded[FERRY_ADAMW_MASTER_WEIGHT], update.value_type,
                                  FERRY_FLOAT32, ENCODED - 3});
    for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
        ferry_encoded_copy(kernel, &ranges[part], false);
}

static bool are_equal(const void *left, const void *right, ferry_float_type type)
{
    for (size_t i = 0; i < ENCODED; i++) {
        const size_t size = ferry_float_size(type);
        uint32_t a = 0, b = 0;
        memcpy(&a, (const char *)left + i * size, size);
        memcpy(&b, (const char *)right + i * size, size);
        if (get_item(&a, 0, type) != get_item(&b, 0, type))
            return false;
    }
    return true;
}

/* On the arrays as agrees_on() has left them. */
static bool agrees_encoded(const ferry_kernel *kernel, const ferry_adamw_update *update)
{
    static const char *const names[] = {"float32 with remainders", "bfloat16", "int8"};
    static encoded_state want, got;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        run_encoded(&ferry_kernel_scalar, ferry_encoding_named(names[i]), *update, &want);
        run_encoded(kernel, ferry_encoding_named(names[i]), *update, &got);
        bool is_same = are_equal(want.values, got.values, update->value_type);
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            is_same &= are_equal(want.decoded[part], got.decoded[part], FERRY_FLOAT32);
        if (!is_same) {
            printf("%s: state in %s differs (types %d, %d; flags %u)\n", kernel->name, names[i],
                   update->value_type, update->gradient_type, update->flags);
            return false;
        }
    }
    return true;
}

static bool agrees(const ferry_kernel *kernel)
{
    ferry_adamw_update update = {.learning_rate = 0.01,
                                 .beta1 = 0.9,
                                 .beta2 = 0.99,
                                 .epsilon = 1e-6,
                                 .weight_decay = 0.1,
                                 .gradient_scale = 3};
    for (int variant = 0; variant < 3 * 3 * 2; variant++) {
        update.value_type = variant % 3;
        update.gradient_type = variant / 3 % 3;
        update.flags = variant / 9 ? FERRY_ADAMW_AMSGRAD | FERRY_ADAMW_MAXIMIZE : 0;
        for (filling how = 0; how < FILLINGS; how++)
            if (!agrees_on(kernel, update, how) || !agrees_encoded(kernel, &update))
                return false;
    }
    printf("%s: the same as scalar\n", kernel->name);
    return true;
}

int main(int argc, char **argv)
{
    bool is_found = argc == 1;
    for (const ferry_kernel *const *kernel = ferry_kernels; *kernel != &ferry_kernel_scalar;
         kernel++) {
        if (argc == 1 ? !(*kernel)->runs_here() : strcmp(argv[1], (*kernel)->name) != 0)
            continue;
        if (!agrees(*kernel))
            return 1;
        is_found = true;
    }
    if (!is_found)
        printf("no kernel is called %s\n", argv[1]);
    return !is_found;
}
