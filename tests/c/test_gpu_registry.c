/* Registered ranges of GPU memory. */
#include <pthread.h>
#include <stdatomic.h>

#include "support/gpu.h"

enum { PART = 512 << 10, PARTS = 4, SIZE = PART * PARTS };

static struct {
    char *contents, *memory;
    ferry_engine *engine;
    ferry_file *file;
} the;

static void set_up(ferry_switch gds)
{
    the.contents = random_bytes(SIZE, 1);
    the.memory = random_gpu_bytes(1, SIZE, 2);
    put_cold_file("file", the.contents, SIZE);
    the.engine =
        make_engine(OPTIONS(.gds = gds, .direct = FERRY_ON, .threads = 3, .block_size = 128 * KIB));
    the.file = open_file(the.engine, "file", FERRY_OPEN_READ);
}

static void tear_down(void)
{
    close_file(the.file);
    ferry_engine_free(the.engine);
    fake_gpu_free(the.memory);
    free(the.contents);
}

static bool reads_right(size_t start, size_t size)
{
    memset(fake_gpu_peek(the.memory + start), 0, size);
    return read_to_gpu(the.file, the.memory + start, size, start) == 0 &&
           gpu_holds(the.memory + start, the.contents + start, size);
}

static void any_pointer_inside_finds_its_base(void **state)
{
    (void)state;
    set_up(FERRY_ON);
    assert_ok(ferry_gpu_register(the.memory + PART, SIZE - PART));
    assert_ok(ferry_gpu_register(the.memory, PART));
    assert_true(reads_right(0, PART));
    assert_true(reads_right(PART + 4096, PART));
    assert_true(reads_right(SIZE - PART, PART));
    assert_int_equal(fake_gpu_count("cufile_bytes"), 3 * PART);
    assert_int_equal(fake_gpu_count("bounced_bytes"), 0);
    assert_ok(ferry_gpu_release(the.memory));
    assert_true(reads_right(0, PART));
    assert_int_equal(fake_gpu_count("bounced_bytes"), PART);
    assert_ok(ferry_gpu_release(the.memory + PART));
    tear_down();
}

static void bad_ranges_never_reach_cufile(void **state)
{
    (void)state;
    char host[8] = "", *memory = random_gpu_bytes(0, 300, 1);
    assert_ok(ferry_gpu_register(memory + 100, 100));
    assert_fails(ferry_gpu_register(memory + 100, 100), EEXIST, "overlaps");
    assert_fails(ferry_gpu_register(memory, 101), EEXIST, "overlaps");
    assert_fails(ferry_gpu_register(memory + 199, 2), EEXIST, "overlaps");
    assert_fails(ferry_gpu_register(memory, 300), EEXIST, "overlaps");
    assert_fails(ferry_gpu_register(memory + 200, 101), EINVAL, "past the end");
    assert_fails(ferry_gpu_register(memory, SIZE_MAX), EINVAL, "past the end");
    assert_fails(ferry_gpu_register(memory, 0), EINVAL, "empty");
    assert_fails(ferry_gpu_register(host, 8), EINVAL, "not GPU memory");
    assert_fails(ferry_gpu_register(NULL, 8), EINVAL, "not GPU memory");
    assert_fails(ferry_gpu_release(memory + 101), ENOENT, "no registration");
    assert_ok(ferry_gpu_release(memory + 100));
    assert_fails(ferry_gpu_release(memory + 100), ENOENT, "no registration");
    assert_int_equal(fake_gpu_count("cuFileBufRegister"), 1);
    fake_gpu_free(memory);
}

/* The default stages and says why; insisting refuses. */
static void check_obstacle(ferry_switch gds, size_t size, int error, const char *words)
{
    if (gds == FERRY_ON) {
        assert_fails(read_to_gpu(the.file, the.memory, size, 0), error, words);
    } else {
        assert_true(reads_right(0, size));
        assert_non_null(strstr(ferry_engine_gds_reason(the.engine), words));
    }
    assert_int_equal(stats_of(the.engine).gds_bytes, 0);
}

static void a_transfer_may_cross_the_end_of_a_registration(void **state)
{
    (void)state;
    for (ferry_switch gds = FERRY_DEFAULT; gds <= FERRY_ON; gds++) {
        set_up(gds);
        assert_ok(ferry_gpu_register(the.memory, PART));
        check_obstacle(gds, PART + 1, ERANGE, "outside its registration");
        assert_ok(ferry_gpu_release(the.memory));
        tear_down();
    }
}

static void a_stale_registration_is_never_used(void **state)
{
    (void)state;
    for (ferry_switch gds = FERRY_DEFAULT; gds <= FERRY_ON; gds++) {
        set_up(gds);
        assert_ok(ferry_gpu_register(the.memory, SIZE));
        fake_gpu_reallocate(the.memory);
        check_obstacle(gds, PART, ESTALE, "freed before it was released");
        assert_fails(ferry_gpu_register(the.memory, SIZE), EEXIST, "freed");
        assert_ok(ferry_gpu_release(the.memory));
        assert_true(reads_right(0, SIZE));
        assert_int_equal(stats_of(the.engine).gds_bytes, SIZE);
        tear_down();
    }
}

static void a_range_that_cannot_be_pinned_still_works(void **state)
{
    (void)state;
    set_up(FERRY_ON);
    fake_gpu_set("pin_room", PART);
    assert_ok(ferry_gpu_register(the.memory, SIZE));
    assert_true(reads_right(PART, PART));
    assert_ok(ferry_gpu_release(the.memory));
    tear_down();
}

static _Atomic unsigned mistakes, readers_left;

static void *read_one_part(void *part)
{
    for (int round = 0; round < (IS_SLOW ? 6 : 20); round++)
        mistakes += !reads_right((uintptr_t)part * PART, PART);
    readers_left--;
    return NULL;
}

/* Two of these compete for each part, under the readers' feet. */
static void *register_and_release(void *first_seed)
{
    uint64_t seed = (uintptr_t)first_seed;
    while (readers_left) {
        const char *part = the.memory + random_below(&seed, PARTS) * PART;
        const int rc = ferry_gpu_register(part, PART);
        nanosleep(&(struct timespec){.tv_nsec = 300000}, NULL);
        mistakes += rc == 0 ? ferry_gpu_release(part) != 0 : rc != -EEXIST;
    }
    return NULL;
}

static void registrations_come_and_go_beside_transfers(void **state)
{
    (void)state;
    set_up(FERRY_ON);
    pthread_t threads[PARTS + 2];
    readers_left = PARTS;
    for (uintptr_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL,
                                        i < PARTS ? read_one_part : register_and_release,
                                        (void *)i),
                         0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(mistakes, 0);
    assert_int_equal(fake_gpu_count("cuFileHandleRegister"), 1);
    assert_true(fake_gpu_count("cuFileBufRegister") > 0);
    tear_down();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(any_pointer_inside_finds_its_base),
        GPU_TEST(bad_ranges_never_reach_cufile),
        GPU_TEST(a_transfer_may_cross_the_end_of_a_registration),
        GPU_TEST(a_stale_registration_is_never_used),
        GPU_TEST(a_range_that_cannot_be_pinned_still_works),
        GPU_TEST(registrations_come_and_go_beside_transfers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
