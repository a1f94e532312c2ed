/* Bad GPU addresses, and a driver that fails. Each ends in the right bytes or a clear error. */
#include <unistd.h>

#include "support/faulty_device.h"
#include "support/gpu.h"

enum { SIZE = (512 << 10) + 777 };

#define SMALL_ENGINE(path)                                                                         \
    OPTIONS(.gds = (path), .direct = FERRY_ON, .threads = 2, .block_size = 256 * KIB,              \
            .staging_bytes = MIB)

/* What every call may give once the driver has failed. */
static bool went_well(int rc)
{
    if (rc == 0)
        return true;
    const char *message = ferry_last_error()->message;
    assert_true(rc == -EIO || rc == -ENODEV);
    if (!strstr(message, "CUDA_ERROR_") && !strstr(message, "cuFile"))
        fail_msg("the driver's error is not named in: %s", message);
    assert_int_equal(fake_gpu_count("queued_copies"), 0);
    return false;
}

/* Saves from one GPU and loads to the other. A file that is published must be right. */
static void round_trip(ferry_switch gds)
{
    char *source = random_gpu_bytes(0, SIZE, 1), *target = random_gpu_bytes(1, SIZE, 2);
    ferry_engine *engine = NULL;
    if (went_well(ferry_engine_create(SMALL_ENGINE(gds), &engine))) {
        const bool is_registered = went_well(ferry_gpu_register(source, SIZE));
        ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE | FERRY_OPEN_NOT_DURABLE);
        const bool is_written = went_well(write_from_gpu(file, source, SIZE, 0));
        if (is_written && went_well(read_to_gpu(file, target, SIZE, 0)))
            assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));
        if (is_written) {
            assert_ok(ferry_file_close(file));
            assert_file_holds("file", fake_gpu_peek(source), SIZE);
            unlink("file");
        }
        ferry_file_free(file);
        assert_int_equal(count_entries("."), 0);
        if (is_registered)
            went_well(ferry_gpu_release(source));
    }
    ferry_engine_free(engine);
    fake_gpu_free(source);
    fake_gpu_free(target);
}

/* Returns the call that failed, or NULL if the trip made too few. */
static const char *trip_with_failure(ferry_switch gds, const char *call, unsigned skipped)
{
    fake_gpu_fail(call, skipped);
    round_trip(gds);
    const char *failed = fake_gpu_stop_failing();
    assert_string_equal(fake_gpu_take_misuse(), "");
    if (*fake_gpu_leftovers())
        fail_msg("after %s failed at step %u: %s", failed, skipped, fake_gpu_leftovers());
    return failed;
}

static bool survives_a_failed_start(void *call)
{
    return trip_with_failure(FERRY_ON, call, 0) != NULL;
}

static bool stages_without_gpudirect(void *call)
{
    fake_gpu_fail(call, 0);
    round_trip(FERRY_DEFAULT);
    return fake_gpu_count("copied_bytes") == 2 * (int64_t)SIZE && !*fake_gpu_take_misuse();
}

/* These are made once in a process. Tests that fork come before this one has made them. */
static void each_call_of_start_up_can_fail(void **state)
{
    (void)state;
    static char *const calls[] = {
        "cuFileDriverOpen", "cuFileDriverGetProperties", "cuFileGetParameterBool", "cuInit",
        "cuDeviceGet",      "cuDevicePrimaryCtxRetain"};
    for (size_t i = 0; CAN_FORK && i < COUNT_OF(calls); i++) {
        assert_child_passed(start_child(survives_a_failed_start, calls[i]));
        if (i < 2)
            assert_child_passed(start_child(stages_without_gpudirect, calls[i]));
    }
}

/* What is released within a context stays behind if that can't be entered: hence a child. */
static bool survives_a_refused_context(void *step)
{
    const unsigned skipped = *(const unsigned *)step;
    fake_gpu_fail("cuCtxPushCurrent_v2", skipped);
    round_trip(skipped % 2 ? FERRY_ON : FERRY_OFF);
    return !*fake_gpu_take_misuse() && fake_gpu_count("pushed_contexts") == 0;
}

static void entering_a_context_can_fail(void **state)
{
    (void)state;
    for (unsigned step = 0; CAN_FORK && step < 60; step += 1 + step / 12)
        assert_child_passed(start_child(survives_a_refused_context, &step));
}

static void every_later_call_can_fail_in_turn(void **state)
{
    (void)state;
    static const char *const calls[] = {"copy",
                                        "cuPointerGetAttributes",
                                        "cuMemHostRegister_v2",
                                        "cuMemHostUnregister",
                                        "cuMemcpyHtoDAsync_v2",
                                        "cuMemcpyDtoHAsync_v2",
                                        "cuStreamCreate",
                                        "cuStreamDestroy_v2",
                                        "cuEventCreate",
                                        "cuEventRecord",
                                        "cuEventQuery",
                                        "cuEventDestroy_v2",
                                        "cuFileHandleRegister",
                                        "cuFileHandleDeregister",
                                        "cuFileBufRegister",
                                        "cuFileBufDeregister",
                                        "cuFileRead",
                                        "cuFileWrite",
                                        "cuCtxPopCurrent_v2"};
    fake_gpu_set("latency_us", 50);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        unsigned failures = 0;
        for (ferry_switch gds = FERRY_ON; gds <= FERRY_OFF; gds++)
            /* The calls that polling repeats are sampled. */
            for (unsigned step = 0; trip_with_failure(gds, calls[i], step);
                 step += 1 + (IS_SLOW ? 2 + 4 * step : step / 4))
                failures++;
        if (!failures)
            fail_msg("%s was never called", calls[i]);
    }
}

static void a_failed_copy_keeps_the_old_file(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(SMALL_ENGINE(FERRY_OFF));
    char *data = random_gpu_bytes(0, SIZE, 1);
    put_cold_file("file", "old", 3);
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE);
    fake_gpu_fail("copy", 1);
    assert_fails(write_from_gpu(file, data, SIZE, 0), EIO, "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_string_equal(ferry_last_error()->path, "file");
    assert_true(ferry_file_close(file) < 0);
    ferry_file_free(file);
    assert_file_holds("file", "old", 3);

    /* The host and the other GPU are still served. */
    char *other = random_gpu_bytes(1, SIZE, 2);
    file = open_file(engine, "file", FERRY_OPEN_WRITE);
    assert_ok(write_now(file, "new", 3, 0));
    assert_ok(write_from_gpu(file, other, SIZE, 0));
    close_file(file);
    assert_file_holds("file", fake_gpu_peek(other), SIZE);
    ferry_engine_free(engine);
    fake_gpu_free(data);
    fake_gpu_free(other);
}

static void short_cufile_transfers_are_resumed(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(SMALL_ENGINE(FERRY_ON));
    char *source = random_gpu_bytes(0, SIZE, 1), *target = fake_gpu_alloc(0, SIZE, false);
    assert_ok(ferry_gpu_register(source, SIZE));
    static const int64_t limits[] = {60 << 10, 50001};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        ferry_file *file = open_file(engine, "file", CREATE | FERRY_OPEN_TRUNCATE);
        fill_random(fake_gpu_peek(target), SIZE, 2);
        fake_gpu_set("gds_most", limits[i]);
        assert_ok(write_from_gpu(file, source, SIZE, 0));
        assert_ok(read_to_gpu(file, target, SIZE, 0));
        assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));
        close_file(file);
        assert_file_holds("file", fake_gpu_peek(source), SIZE);
    }
    assert_true(stats_of(engine).retries > 0);

    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    for (int64_t most = 0; most < 2; most++) { /* No progress is an error, not an endless loop. */
        fake_gpu_set("gds_most", most);
        assert_true(read_to_gpu(file, target, SIZE, 0) < 0);
        assert_true(write_from_gpu(file, source, SIZE, 0) < 0);
    }
    ferry_file_free(file);
    assert_ok(ferry_gpu_release(source));
    ferry_engine_free(engine);
    fake_gpu_free(source);
    fake_gpu_free(target);
}

static void validation_sees_a_wrong_transfer(void **state)
{
    (void)state;
    char *data = random_gpu_bytes(0, MIB, 1);
    put_cold_file("file", fake_gpu_peek(data), MIB);
    for (ferry_switch gds = FERRY_ON; gds <= FERRY_OFF; gds++) {
        ferry_engine *engine = make_engine(SMALL_ENGINE(gds));
        ferry_file *file = open_file(engine, "file", FERRY_OPEN_READ);
        fake_gpu_set("corrupts", 1);
        assert_fails(
            move_now(ferry_read_many, file, (ferry_segment){data, MIB, 0, ON_GPU(NULL)}, VALIDATE),
            EIO, "valid");
        assert_fails(read_to_gpu(file, data, MIB, 4096), ENODATA, "");
        close_file(file);
        ferry_engine_free(engine);
    }
    fake_gpu_free(data);
}

static void a_drive_that_fails_leaves_no_copy_behind(void **state)
{
    (void)state;
    fake_gpu_set("latency_us", 3000);
    ferry_engine *engine = make_faulty_engine(SMALL_ENGINE(FERRY_OFF), 1);
    char *data = random_gpu_bytes(0, 4 * MIB, 1);
    put_cold_file("file", fake_gpu_peek(data), 4 * MIB);
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    device.error_offset = MIB;
    device.read_error = device.write_error = -ENOSPC;
    assert_fails(read_to_gpu(file, data, 4 * MIB, 0), ENOSPC, "file");
    assert_int_equal(fake_gpu_count("queued_copies"), 0);
    assert_fails(write_from_gpu(file, data, 4 * MIB, 0), ENOSPC, "file");
    assert_int_equal(fake_gpu_count("queued_copies"), 0);
    device.read_error = 0;
    device.reap_error = -EBADF;
    assert_true(read_to_gpu(file, data, 4 * MIB, 0) < 0);
    assert_int_equal(fake_gpu_count("queued_copies"), 0);
    ferry_file_free(file);
    ferry_engine_free(engine);
    fake_gpu_free(data);
}

static void bad_addresses_and_other_devices_are_refused(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(NULL);
    ferry_file *file = open_file(engine, "file", CREATE);
    char host[8] = "", *data = random_gpu_bytes(0, 4096, 1), *freed = random_gpu_bytes(0, 4096, 1);
    fake_gpu_free(freed);
    assert_fails(write_from_gpu(file, freed, 8, 0), EINVAL, "not GPU memory, or has been freed");
    assert_fails(write_from_gpu(file, host, 8, 0), EINVAL, "not GPU memory");
    assert_fails(write_from_gpu(file, data + 1, 4096, 0), EINVAL, "past the end");
    const ferry_layout *spread = ON_GPU(NULL, .item_size = 1, .dimensions = 1,
                                        .shape = (int64_t[]){2}, .strides = (int64_t[]){4096});
    assert_fails(move_now(ferry_write_many, file, (ferry_segment){data, 2, 0, spread}, NULL),
                 EINVAL, "past the end");

    ferry_layout other = {.struct_size = sizeof other, .device_type = 10};
    const ferry_segment batch[] = {{data, 8, 0, ON_GPU(NULL)}, {host, 8, 8, &other}};
    assert_fails(ferry_write_many(file, batch, 2, NULL, NULL), ENOTSUP, "ROCm");
    other.device_type = 14;
    assert_fails(ferry_write_many(file, batch, 2, NULL, NULL), ENOTSUP, "XPU");

    const ferry_segment misplaced = {data, 8, 0, ON_GPU(fake_gpu_stream(1))};
    assert_fails(move_now(ferry_write_many, file, misplaced, NULL), EIO, "INVALID_HANDLE");
    assert_string_equal(fake_gpu_take_misuse(), "cuEventRecord: a stream of another context");
    close_file(file);
    assert_file_holds("file", "", 0);
    ferry_engine_free(engine);
    fake_gpu_free(data);
}

static ferry_file *inherited;

static bool child_is_refused(void *data)
{
    char byte;
    assert_fails(read_to_gpu(inherited, data, SIZE, 0), ENODEV, "forked");
    assert_fails(ferry_gpu_register(data, SIZE), ENODEV, "forked");
    assert_ok(read_now(inherited, &byte, 1, 0));
    ferry_file_free(inherited);
    return !*fake_gpu_take_misuse();
}

static void a_forked_child_leaves_the_driver_alone(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(SMALL_ENGINE(FERRY_ON));
    char *data = random_gpu_bytes(0, SIZE, 1);
    put_cold_file("file", fake_gpu_peek(data), SIZE);
    inherited = open_file(engine, "file", FERRY_OPEN_READ);
    assert_ok(read_to_gpu(inherited, data, SIZE, 0));
    if (CAN_FORK)
        assert_child_passed(start_child(child_is_refused, data));
    assert_ok(read_to_gpu(inherited, data, SIZE, 0));
    close_file(inherited);
    ferry_engine_free(engine);
    fake_gpu_free(data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(each_call_of_start_up_can_fail),
        GPU_TEST(entering_a_context_can_fail),
        GPU_TEST(a_failed_copy_keeps_the_old_file),
        GPU_TEST(short_cufile_transfers_are_resumed),
        GPU_TEST(validation_sees_a_wrong_transfer),
        GPU_TEST(a_drive_that_fails_leaves_no_copy_behind),
        GPU_TEST(bad_addresses_and_other_devices_are_refused),
        GPU_TEST(a_forked_child_leaves_the_driver_alone),
        GPU_TEST(every_later_call_can_fail_in_turn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
