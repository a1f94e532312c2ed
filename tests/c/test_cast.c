/* Casts and strided copies, in buffers of the exact size. Python compares every value with torch.
 */
#include "memory/cast.h"
#include "memory/strided.h"
#include "support/support.h"

static void every_length_is_cast_from_any_address(void **state)
{
    (void)state;
    const size_t counts[] = {1, 1023, 1024, 1025, 3000};
    for (size_t n = 0; n < COUNT_OF(counts); n++) {
        const size_t count = counts[n];
        char *floats = malloc(1 + 4 * count), *halves = malloc(1 + 2 * count);
        double *doubles = malloc(8 * count);
        for (size_t i = 0; i < count; i++)
            memcpy(floats + 1 + 4 * i, &(float){i == count - 1 ? 1e9F : (float)(i % 2048)}, 4);
        assert_int_equal(ferry_cast(halves + 1, 2 * count, "F16", floats + 1, 4 * count, "F32"), 1);
        assert_int_equal(ferry_cast(doubles, 8 * count, "F64", halves + 1, 2 * count, "F16"), 0);
        for (size_t i = 0; i < count; i++)
            assert_true(doubles[i] == (i == count - 1 ? __builtin_inf() : (double)(i % 2048)));
        free(doubles);
        free(halves);
        free(floats);
    }
}

static void a_copy_goes_between_any_two_layouts(void **state)
{
    (void)state;
    enum { ROWS = 700, COLUMNS = 501 }; /* More than one step of the copy. */
    static uint32_t wide[ROWS][2 * COLUMNS], transposed[COLUMNS][ROWS];
    fill_random(wide, sizeof wide, 1);
    ferry_layout layout = {.item_size = 4, .dimensions = 2, .shape = (int64_t[]){ROWS, COLUMNS}};
    ferry_strided *from, *to;
    layout.strides = (int64_t[]){sizeof *wide, 8};
    assert_ok(ferry_strided_create(&layout, sizeof transposed, false, &from));
    layout.strides = (int64_t[]){4, sizeof *transposed};
    assert_ok(ferry_strided_create(&layout, sizeof transposed, true, &to));
    assert_ok(ferry_strided_copy(to, (char *)transposed, from, (char *)wide, sizeof transposed));
    for (size_t row = 0; row < ROWS; row++)
        for (size_t column = 0; column < COLUMNS; column++)
            assert_int_equal(transposed[column][row], wide[row][2 * column]);
    free(to);
    free(from);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length_is_cast_from_any_address),
        cmocka_unit_test(a_copy_goes_between_any_two_layouts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
