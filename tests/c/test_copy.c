/* Copying many ranges at once. */
#include "support/support.h"

static void ranges_of_every_size_arrive_and_nothing_else_changes(void **state)
{
    (void)state;
    enum { MOST = 4000 };
    const size_t size = 40 * MIB;
    char *source = random_bytes(size, 1), *into = calloc(size, 1), *expected = calloc(size, 1);
    ferry_copy_range *ranges = calloc(MOST, sizeof *ranges);
    uint64_t seed = 2;
    size_t count = 0;
    for (size_t at = 1; count < MOST && at + 4 * MIB < size; count++) {
        const size_t length = random_below(&seed, (uint64_t)1 << random_below(&seed, 23));
        const char *from = source + random_below(&seed, size - length);
        ranges[count] = (ferry_copy_range){into + at, from, length};
        memcpy(expected + at, from, length);
        at += length + random_below(&seed, 3);
    }
    assert_ok(ferry_copy_many(ranges, count));
    assert_true(memcmp(into, expected, size) == 0);
    free(ranges);
    free(expected);
    free(into);
    free(source);
}

static void a_bad_range_stops_everything(void **state)
{
    (void)state;
    char into[2] = "a";
    ferry_copy_range ranges[] = {{into, "b", 1}, {NULL, NULL, 0}, {NULL, "c", 1}};
    assert_fails(ferry_copy_many(ranges, 3), EINVAL, "range 2");
    ranges[2] = (ferry_copy_range){into, "c", SIZE_MAX};
    assert_fails(ferry_copy_many(ranges, 3), EINVAL, "add up");
    assert_fails(ferry_copy_many(NULL, 1), EINVAL, "NULL");
    assert_string_equal(into, "a");
    assert_ok(ferry_copy_many(NULL, 0));
    assert_ok(ferry_copy_many(ranges, 2));
    assert_string_equal(into, "b");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranges_of_every_size_arrive_and_nothing_else_changes),
        cmocka_unit_test(a_bad_range_stops_everything),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
