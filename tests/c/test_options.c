/* Sizes, options, and the effect of each option. */
#include <fcntl.h>
#include <unistd.h>

#include "config/options.h"
#include "support/faulty_device.h"
#include "support/support.h"

static void sizes_parse_as_people_type_them(void **state)
{
    (void)state;
    const char *same[] = {"256M",     "256MiB",    "256mb",  "0.25G",     ".25gib",
                          " 256 MB ", "268435456", "256M\r", "262144.0K", "268435456B"};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(same); i++) {
        assert_ok(ferry_parse_size(same[i], &bytes));
        assert_int_equal(bytes, 256 * MIB);
    }
    assert_ok(ferry_parse_size("0.1K", &bytes));
    assert_int_equal(bytes, 102);
    assert_ok(ferry_parse_size("18446744073709551615", &bytes));
    assert_int_equal(bytes, UINT64_MAX);
    const char *bad[] = {"",     "M",   ".",   "-1",  "+1",   "1e3",       "0x10",
                         "1,5G", "1MM", "1iB", "1.5", "1 2M", "16777216T", "18446744073709551616"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(ferry_parse_size(bad[i], &bytes), EINVAL, bad[i]);
}

static void options_are_set_from_text(void **state)
{
    (void)state;
    ferry_engine_options options = {.struct_size = sizeof options};
    assert_ok(ferry_engine_options_set(&options, "block_size", "0.5M"));
    assert_ok(ferry_engine_options_set(&options, "threads", " 3 "));
    assert_ok(ferry_engine_options_set(&options, "direct", "False"));
    assert_ok(ferry_engine_options_set(&options, "backend", "AIO"));
    assert_fails(ferry_engine_options_set(&options, "threads", "0"), EINVAL, "threads must be");
    assert_fails(ferry_engine_options_set(&options, "threads", "4294967297"), EINVAL, "to 256");
    assert_fails(ferry_engine_options_set(&options, "queue_depth", "1K"), EINVAL, "'1K'");
    assert_fails(ferry_engine_options_set(&options, "block_size", "5000"), EINVAL, "multiple");
    assert_fails(ferry_engine_options_set(&options, "direct", "maybe"), EINVAL, "'maybe'");
    assert_fails(ferry_engine_options_set(&options, "backend", "spdk"), EINVAL, "'spdk'");
    assert_fails(ferry_engine_options_set(&options, "speed", "1"), EINVAL, "'speed'");
    assert_int_equal(options.block_size, 512 * KIB);
    assert_int_equal(options.threads, 3);
    assert_int_equal(options.direct, FERRY_OFF);
    assert_string_equal(options.backend, "aio");
    assert_ok(ferry_engine_options_set(&options, "threads", "auto"));
    assert_int_equal(options.threads, 0);

    setenv("TENSORFERRY_QUEUE_DEPTH", "7", 1);
    assert_ok(ferry_options_from_environment(&options));
    assert_int_equal(options.queue_depth, 7);
    setenv("TENSORFERRY_QUEUE_DEPTH", "lots", 1);
    assert_fails(ferry_options_from_environment(&options), EINVAL, "TENSORFERRY_QUEUE_DEPTH");
    unsetenv("TENSORFERRY_QUEUE_DEPTH");
}

static void absurd_options_are_refused(void **state)
{
    (void)state;
    ferry_engine *engine;
    assert_fails(ferry_engine_create(OPTIONS(.threads = 100000), &engine), EINVAL, "threads");
    assert_int_equal(ferry_last_error()->kind, FERRY_ERROR_ARGUMENT);
    assert_null(engine);
    assert_fails(ferry_engine_create(OPTIONS(.block_size = 1), &engine), EINVAL, "block_size");
    assert_fails(ferry_engine_create(OPTIONS(.direct = 9), &engine), EINVAL, "direct");
    assert_fails(ferry_engine_create(OPTIONS(.backend = "x"), &engine), EINVAL, "backend");
    assert_fails(ferry_engine_create(OPTIONS(.threads = 2, .staging_bytes = 4096), &engine), EINVAL,
                 "staging_bytes");
    assert_fails(ferry_engine_create(&(ferry_engine_options){0}, &engine), EINVAL, "struct_size");
}

static void structs_of_other_releases_work(void **state)
{
    (void)state;
    ferry_engine_options older = {offsetof(ferry_engine_options, threads), .queue_depth = 5,
                                  .threads = 100000};
    ferry_engine *engine = make_engine(&older);
    struct {
        ferry_engine_options options;
        uint64_t later_field;
    } newer = {{.struct_size = sizeof newer}, 1};
    ferry_engine *refused;
    assert_fails(ferry_engine_create(&newer.options, &refused), EINVAL, "lacks");
    assert_ok(ferry_engine_get_options(engine, &newer.options));
    assert_int_equal(newer.options.queue_depth, 5);
    assert_int_equal(newer.later_field, 0);
    ferry_engine_free(make_engine(&newer.options));
    ferry_engine_free(engine);
}

enum { SIZE = 8 << 20 };

/* Read a cold file into memory that is misaligned by shift. Frees the engine. */
static ferry_stats measure(ferry_engine *engine, size_t shift)
{
    char *data = random_bytes(SIZE, 1), *into = random_bytes(SIZE + shift, 2);
    put_cold_file("file", data, SIZE);
    assert_ok(ferry_read_file(engine, "file", into + shift, SIZE, 0, NULL));
    assert_true(memcmp(data, into + shift, SIZE) == 0);
    ferry_stats stats = stats_of(engine);
    assert_int_equal(stats.read_bytes, SIZE);
    free(data);
    free(into);
    ferry_engine_free(engine);
    return stats;
}

static void each_option_has_its_effect_on_every_backend(void **state)
{
    (void)state;
    for (const char *const *name = real_backends(); *name; name++) {
#define WITH(...) make_engine(OPTIONS(.backend = *name, .threads = 1, __VA_ARGS__))
        ferry_stats stats = measure(WITH(.block_size = 64 * KIB, .queue_depth = 16), 0);
        assert_int_equal(stats.zero_copy_bytes, SIZE);
        assert_int_equal(stats.device_requests, 128);
        assert_int_equal(stats.peak_queue_depth, 16);
        assert_true(stats.submit_calls < 128);

        stats =
            measure(WITH(.block_size = 256 * KIB, .queue_depth = 3, .single_submit = FERRY_ON), 0);
        assert_int_equal(stats.device_requests, 32);
        assert_int_equal(stats.submit_calls, 32);
        assert_int_equal(stats.peak_queue_depth, 3);

        stats = measure(
            WITH(.block_size = 256 * KIB, .queue_depth = 8, .overlap_events = FERRY_OFF), 1);
        assert_int_equal(stats.submit_calls, 4);
        assert_int_equal(stats.overlapped_blocks, 0);
        assert_true(measure(WITH(.block_size = 256 * KIB, .queue_depth = 8), 1).overlapped_blocks);

        stats = measure(WITH(.staging_bytes = MIB), 1);
        assert_int_equal(stats.staged_bytes, SIZE);
        assert_in_range(stats.peak_staging_bytes, 1, MIB);

        assert_int_equal(measure(WITH(.direct = FERRY_OFF), 1).cached_bytes, SIZE);
    }
}

static void workers_share_one_large_request(void **state)
{
    (void)state;
    ferry_engine *engine =
        make_faulty_engine(OPTIONS(.threads = 3, .queue_depth = 4, .block_size = 64 * KIB), 1);
    char *data = random_bytes(MIB, 1);
    ferry_file *file = open_file(engine, "file", CREATE);
    device.is_stalled = true;
    assert_ok(ferry_write(file, data, MIB, 0, NULL));
    await_queued(12);
    device.is_stalled = false;
    close_file(file);
    assert_int_equal(stats_of(engine).threads_used, 3);
    free(data);
    ferry_engine_free(engine);
}

static void cached_data_is_read_from_the_cache_unless_direct_is_demanded(void **state)
{
    (void)state;
    char *data = random_bytes(SIZE, 1), *into = random_bytes(SIZE + 1, 2);
    put_cold_file("file", data, SIZE);
    int fd = open("file", O_WRONLY);
    assert_int_equal(write(fd, data, SIZE / 2), SIZE / 2);
    close(fd);
    for (ferry_switch direct = FERRY_DEFAULT; direct <= FERRY_ON; direct++) {
        ferry_engine *engine = make_engine(OPTIONS(.direct = direct));
        assert_ok(ferry_read_file(engine, "file", into + 1, SIZE, 0, NULL));
        assert_true(memcmp(data, into + 1, SIZE) == 0);
        assert_int_equal(stats_of(engine).cached_bytes, direct ? 0 : SIZE / 2);
        ferry_engine_free(engine);
    }
    free(data);
    free(into);
}

static uint64_t cached_when_cold(ferry_switch direct, unsigned flags, size_t file_size, size_t size)
{
    char *data = random_bytes(file_size, 1), *into = random_bytes(size, 2);
    put_cold_file("file", data, file_size);
    ferry_engine *engine = make_engine(OPTIONS(.direct = direct));
    ferry_file *file = open_file(engine, "file", flags);
    assert_ok(ferry_read(file, into, size, 0, NULL));
    close_file(file);
    assert_true(memcmp(data, into, size) == 0);
    const uint64_t cached = stats_of(engine).cached_bytes;
    ferry_engine_free(engine);
    free(data);
    free(into);
    return cached;
}

static void a_shared_file_goes_through_the_cache_where_that_pays(void **state)
{
    (void)state;
    assert_int_equal(cached_when_cold(FERRY_DEFAULT, FERRY_OPEN_READ, MIB, MIB), 0);
    assert_int_equal(cached_when_cold(FERRY_DEFAULT, FERRY_OPEN_SHARED, 3 * MIB, 3 * MIB), 3 * MIB);
    assert_int_equal(cached_when_cold(FERRY_DEFAULT, FERRY_OPEN_SHARED, 9 * MIB, MIB), MIB);
    assert_int_equal(cached_when_cold(FERRY_DEFAULT, FERRY_OPEN_SHARED, 9 * MIB, 3 * MIB), 0);
    assert_int_equal(cached_when_cold(FERRY_DEFAULT, FERRY_OPEN_CACHED, 9 * MIB, 3 * MIB), 3 * MIB);
    assert_int_equal(cached_when_cold(FERRY_ON, FERRY_OPEN_CACHED, MIB, MIB), 0);
    ferry_file *file;
    assert_fails(ferry_file_open(NULL, "file", FERRY_OPEN_WRITE | FERRY_OPEN_SHARED, &file), EINVAL,
                 "flags");
}

static void direct_io_in_memory_is_an_error_only_when_demanded(void **state)
{
    (void)state;
    char path[] = "/dev/shm/tensorferry-test-XXXXXX";
    close(mkstemp(path));
    ferry_engine *automatic = make_engine(NULL), *strict = make_engine(OPTIONS(.direct = FERRY_ON));
    assert_ok(ferry_write_file(automatic, path, "kept", 4, 0, VALIDATE));
    assert_int_equal(stats_of(automatic).cached_bytes, 4);
    ferry_file *file;
    assert_fails(ferry_file_open(strict, path, CREATE | FERRY_OPEN_TRUNCATE, &file), EINVAL,
                 "cannot use direct I/O");
    assert_file_holds(path, "kept", 4);
    unlink(path);
    ferry_engine_free(automatic);
    ferry_engine_free(strict);
}

/* The cross build has no gconv modules, so there this shows that none is needed. */
static void settings_are_read_in_every_encoding(void **state)
{
    (void)state;
    const uint16_t text[] = {0xFEFF, '#', 0xD83D, 0xDE00, '\r', 't', 'h', 'r',
                             'e',    'a', 'd',    's',    0xA0, '=', '7'};
    const size_t count = sizeof text / sizeof *text;
    for (unsigned form = 0; form < 8; form++) {
        const size_t unit = form & 1 ? 4 : 2, first = form & 2 ? 1 : 0;
        unsigned char bytes[4 * sizeof text / sizeof *text];
        for (size_t i = 0; i < count * unit; i++)
            bytes[i] =
                (unsigned char)(text[i / unit] >> 8 * (form & 4 ? unit - 1 - i % unit : i % unit));
        put_cold_file("settings", bytes + first * unit, (count - first) * unit);
        ferry_engine_options options = {.struct_size = sizeof options};
        assert_ok(ferry_settings_read("settings", &options));
        assert_int_equal(options.threads, 7);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_parse_as_people_type_them),
        cmocka_unit_test(options_are_set_from_text),
        SCRATCH_TEST(settings_are_read_in_every_encoding),
        SCRATCH_TEST(absurd_options_are_refused),
        SCRATCH_TEST(structs_of_other_releases_work),
        SCRATCH_TEST(each_option_has_its_effect_on_every_backend),
        SCRATCH_TEST(workers_share_one_large_request),
        SCRATCH_TEST(cached_data_is_read_from_the_cache_unless_direct_is_demanded),
        SCRATCH_TEST(a_shared_file_goes_through_the_cache_where_that_pays),
        SCRATCH_TEST(direct_io_in_memory_is_an_error_only_when_demanded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
