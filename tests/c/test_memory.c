/* Buffers, staging and strided copies. */
#include <sys/mman.h>
#include <unistd.h>

#include "memory/arena.h"
#include "memory/staging.h"
#include "memory/strided.h"
#include "support/support.h"

static void buffers_are_aligned_and_absurd_sizes_are_refused(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 1, 128 * KIB, 2 * MIB + 1};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        void *data;
        assert_ok(ferry_buffer_alloc(sizes[i], &data));
        assert_int_equal((uintptr_t)data % (sizes[i] > 2 * MIB ? 2 * MIB : 4096), 0);
        memset(data, 1, sizes[i]);
        ferry_buffer_free(data, sizes[i]);
    }
    void *data;
    assert_fails(ferry_buffer_alloc(SIZE_MAX, &data), ENOMEM, "18446744073709551615 bytes");
    assert_null(data);
}

/* 1 if its page is in memory, 0 if not, and -1 if it is not mapped. */
static int residence(void *page)
{
    unsigned char state;
    return mincore(page, 1, &state) < 0 ? -1 : state & 1;
}

static void an_arena_frees_each_buffer_and_spares_its_neighbours(void **state)
{
    (void)state;
    enum { COUNT = 24 };
    const size_t page = (size_t)getpagesize();
    for (uint64_t round = 0, seed = 1; round < 8; round++) {
        char *buffers[COUNT];
        size_t sizes[COUNT], total = 0;
        for (size_t i = 0; i < COUNT; i++)
            total += sizes[i] = page * (1 + random_below(&seed, (i % 8 ? 1 : 20) * MIB / 4 / page));
        ferry_arena *arena = ferry_arena_create(total + round / 4 * 3 * MIB, round % 2);
        for (size_t i = 0; i < COUNT; i++) {
            buffers[i] = ferry_arena_take(arena, sizes[i]);
            buffers[i][0] = buffers[i][sizes[i] - 1] = (char)(i + 1);
        }
        assert_int_equal(ferry_arena_room(arena), round / 4 * 3 * MIB);
        ferry_arena_close(arena);
        for (size_t turn = 0; turn < COUNT; turn++) {
            const size_t i = (turn * 7 + round) % COUNT;
            assert_int_equal(buffers[i][0], i + 1);
            assert_int_equal(buffers[i][sizes[i] - 1], i + 1);
            ferry_arena_give_back(arena, buffers[i], sizes[i]);
            assert_true(residence(buffers[i]) < 1);
        }
        for (size_t i = 0; i < COUNT; i++)
            assert_int_equal(residence(buffers[i]), -1);
    }
}

static void staging_never_lends_a_unit_twice(void **state)
{
    (void)state;
    enum { UNITS = 200 };
    ferry_staging staging;
    assert_ok(ferry_staging_init(&staging, UNITS * FERRY_UNIT));
    struct {
        char *run;
        size_t units;
    } loans[16] = {0};
    bool lent[UNITS] = {0};
    for (uint64_t seed = 1, round = 0; round < 20000; round++) {
        size_t i = random_below(&seed, COUNT_OF(loans));
        const bool gives_back = loans[i].run;
        if (gives_back) {
            ferry_staging_give_back(&staging, loans[i].run, loans[i].units * FERRY_UNIT - 7);
        } else {
            loans[i].units = 1 + random_below(&seed, 70);
            loans[i].run = ferry_staging_take(&staging, loans[i].units * FERRY_UNIT - 7);
        }
        if (!loans[i].run) {
            for (size_t unit = 0, free_run = 0; unit < UNITS; unit++) {
                free_run = lent[unit] ? 0 : free_run + 1;
                assert_true(free_run < loans[i].units);
            }
            continue;
        }
        const size_t first = (size_t)(loans[i].run - staging.memory) / FERRY_UNIT;
        assert_true(first + loans[i].units <= UNITS);
        for (size_t unit = first; unit < first + loans[i].units; unit++) {
            assert_int_equal(lent[unit], gives_back);
            lent[unit] = !gives_back;
        }
        if (gives_back)
            loans[i].run = NULL;
    }
    ferry_staging_destroy(&staging);
}

/* Where row-major byte number at lies, from the first item. */
static int64_t place_of(const ferry_layout *layout, uint64_t at)
{
    int64_t place = (int64_t)(at % layout->item_size);
    at /= layout->item_size;
    for (size_t i = layout->dimensions; i-- > 0; at /= (uint64_t)layout->shape[i])
        place += (int64_t)(at % (uint64_t)layout->shape[i]) * layout->strides[i];
    return place;
}

static void strided_copies_match_plain_indexing(void **state)
{
    (void)state;
    for (uint64_t round = 0; round < 1500; round++) {
        uint64_t seed = round;
        int64_t shape[4], strides[4];
        ferry_layout layout = {.struct_size = sizeof layout, .shape = shape, .strides = strides};
        layout.item_size = (size_t[]){1, 2, 3, 4, 8, 16}[random_below(&seed, 6)];
        layout.dimensions = random_below(&seed, 5);
        layout.sign_bytes = round % 4 ? 0 : random_below(&seed, 1U << layout.item_size);

        /* A dense array with its axes rotated, some of them stepped or reversed. */
        size_t size = layout.item_size;
        int64_t extent = (int64_t)size, first = 0;
        for (size_t i = 0, turn = random_below(&seed, 4); i < layout.dimensions; i++) {
            size_t axis = (layout.dimensions - 1 - i + turn) % layout.dimensions;
            shape[axis] = 1 + (int64_t)random_below(&seed, layout.dimensions == 2 ? 80 : 6);
            strides[axis] = extent * (random_below(&seed, 4) ? 1 : 2);
            extent = strides[axis] * shape[axis];
            if (random_below(&seed, 5) == 0) {
                first += strides[axis] * (shape[axis] - 1);
                strides[axis] = -strides[axis];
            }
            size *= (size_t)shape[axis];
        }
        ferry_strided *strided;
        assert_ok(ferry_strided_create(&layout, size, true, &strided));
        if (!strided) {
            assert_true(!layout.sign_bytes && place_of(&layout, size - 1) == (int64_t)size - 1);
            continue;
        }

        const size_t skip = round % 2 ? 0 : random_below(&seed, size);
        const size_t length = size - skip - (round % 3 ? 0 : random_below(&seed, size - skip));
        char *source = random_bytes(extent, 1), *packed = random_bytes(length, 2);
        char *target = random_bytes(extent, 3), *expected = random_bytes(extent, 3);
        ferry_strided_gather(strided, source + first, skip, packed, length);
        for (size_t at = skip; at < skip + length; at++) {
            const int64_t place = first + place_of(&layout, at);
            const unsigned flip = layout.sign_bytes >> at % layout.item_size & 1 ? 0x80 : 0;
            assert_true((unsigned char)packed[at - skip] == ((unsigned char)source[place] ^ flip));
            expected[place] = source[place];
        }
        ferry_strided_scatter(strided, target + first, skip, packed, length);
        assert_true(memcmp(target, expected, extent) == 0);
        free(strided);
        free(source);
        free(packed);
        free(target);
        free(expected);
    }
}

static void bad_layouts_are_refused(void **state)
{
    (void)state;
    int64_t shape[] = {3, 5}, strides[] = {0, 4};
    ferry_layout layout = {sizeof layout, 4, 2, shape, strides, .sign_bytes = 0};
    ferry_strided *strided;
    assert_ok(ferry_strided_create(&layout, 60, false, &strided));
    free(strided);
    assert_fails(ferry_strided_create(&layout, 60, true, &strided), EINVAL, "overlap");
    strides[0] = 16;
    assert_fails(ferry_strided_create(&layout, 60, true, &strided), EINVAL, "overlap");
    assert_fails(ferry_strided_create(&layout, 64, false, &strided), EINVAL, "64 bytes");
    strides[0] = INT64_MIN;
    assert_fails(ferry_strided_create(&layout, 60, false, &strided), EINVAL, "60 bytes");
    layout.sign_bytes = 1 << 4;
    assert_fails(ferry_strided_create(&layout, 60, false, &strided), EINVAL, "sign_bytes");
    layout.dimensions = FERRY_MAX_DIMENSIONS + 1;
    assert_fails(ferry_strided_create(&layout, 60, false, &strided), EINVAL, "at most 64");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_are_aligned_and_absurd_sizes_are_refused),
        cmocka_unit_test(an_arena_frees_each_buffer_and_spares_its_neighbours),
        cmocka_unit_test(staging_never_lends_a_unit_twice),
        cmocka_unit_test(strided_copies_match_plain_indexing),
        cmocka_unit_test(bad_layouts_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
