/* The sequential writer. */
#include <pthread.h>

#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

#define RING(...)                                                                                  \
    (&(ferry_writer_options){.struct_size = sizeof(ferry_writer_options), __VA_ARGS__})
#define SMALL_RING RING(.buffer_size = 8 * KIB, .buffers = 3)

static ferry_engine *engine;
static char *data;

static int set_up(void **state)
{
    int rc = enter_scratch(state);
    engine = make_faulty_engine(NULL, 1);
    data = random_bytes(MIB, 1);
    put_cold_file("file", "old", 3);
    return rc;
}

static int tear_down(void **state)
{
    free(data);
    ferry_engine_free(engine);
    return leave_scratch(state);
}

static ferry_writer *open_writer(const ferry_writer_options *options)
{
    ferry_writer *writer;
    assert_ok(ferry_writer_open(engine, "file", options, &writer));
    return writer;
}

static void assert_untouched(void)
{
    assert_file_holds("file", "old", 3);
    assert_int_equal(count_entries("."), 1);
}

static void any_mix_of_calls_gives_the_bytes_in_order(void **state)
{
    (void)state;
    device.is_erratic = true;
    for (uint64_t round = 1; round <= 20; round++) {
        uint64_t seed = round;
        ferry_writer *writer =
            open_writer(RING(.buffer_size = 4 * KIB * (1 + round % 3), .buffers = 2 + round % 4,
                             .flags = FERRY_OPEN_NOT_DURABLE));
        size_t end = 0;
        for (uint64_t call = 0; call < 2 * (round - 1); call++) {
            const size_t size = random_below(&seed, random_below(&seed, 2) ? 25000 : 10);
            const uint64_t choice = random_below(&seed, 8);
            if (choice < 2)
                assert_ok(ferry_writer_submit(
                    writer, &(ferry_segment){.data = data + end, .size = size}, NULL));
            else
                assert_ok(ferry_writer_write(writer, data + end, size));
            if (choice == 2)
                assert_ok(ferry_writer_drain(writer, FERRY_FOREVER));
            end += size;
            assert_int_equal(ferry_writer_size(writer), end);
        }
        assert_ok(ferry_writer_close(writer));
        assert_ok(ferry_writer_close(writer));
        assert_fails(ferry_writer_write(writer, data, 1), EBADF, "closed");
        ferry_writer_free(writer);
        assert_file_holds("file", data, end);
    }
}

static void whole_buffers_reach_the_device_without_another_copy(void **state)
{
    (void)state;
    ferry_writer *writer = open_writer(RING(.buffer_size = 256 * KIB));
    assert_ok(ferry_writer_write(writer, data + 1, MIB - 1));
    assert_ok(ferry_writer_drain(writer, FERRY_FOREVER));
    assert_file_holds("file", "old", 3);
    assert_true(stats_of(engine).zero_copy_bytes >= 768 * KIB);
    start_trace();
    assert_ok(ferry_writer_close(writer));
    assert_string_equal(stop_trace(), "fsync(file) renameat fsync(directory)");
    ferry_writer_free(writer);
    assert_file_holds("file", data + 1, MIB - 1);
}

static void writes_wait_only_once_the_ring_is_full(void **state)
{
    (void)state;
    ferry_writer *writer = open_writer(SMALL_RING);
    device.is_stalled = true;
    assert_ok(ferry_writer_write(writer, data, 20 * KIB));
    size_t taken;
    assert_fails(
        ferry_writer_write_some(writer, data + 20 * KIB, 9 * KIB, 20 * MILLISECOND_NS, &taken),
        ETIMEDOUT, "");
    assert_int_equal(taken, 4 * KIB);
    assert_fails(ferry_writer_drain(writer, 0), ETIMEDOUT, "");
    device.is_stalled = false;
    assert_ok(ferry_writer_write(writer, data + 24 * KIB, 5 * KIB));
    assert_ok(ferry_writer_close(writer));
    ferry_writer_free(writer);
    assert_file_holds("file", data, 29 * KIB);
}

static void a_failed_write_is_reported_by_every_later_call(void **state)
{
    (void)state;
    ferry_writer *writer = open_writer(SMALL_RING);
    device.error_offset = 9 * KIB;
    device.write_error = -ENOSPC;
    assert_fails(ferry_writer_write(writer, data, MIB), ENOSPC, "file");
    device.write_error = 0;
    assert_fails(ferry_writer_write(writer, data, 1), ENOSPC, "file");
    assert_fails(ferry_writer_close(writer), ENOSPC, "file");
    assert_fails(ferry_writer_close(writer), ENOSPC, "file");
    assert_untouched();
    ferry_writer_free(writer);
}

static void a_failed_submission_is_reported_by_every_later_call(void **state)
{
    (void)state;
    const ferry_segment segment = {.data = data, .size = 5};
    for (int drain_first = 0; drain_first < 2; drain_first++) {
        ferry_writer *writer = open_writer(NULL);
        ferry_request *request;
        device.write_error = -ENOSPC;
        assert_ok(ferry_writer_submit(writer, &segment, &request));
        if (drain_first)
            assert_fails(ferry_writer_drain(writer, FERRY_FOREVER), ENOSPC, "file");
        assert_fails(ferry_request_wait(request, FERRY_FOREVER), ENOSPC, "file");
        ferry_request_free(request);
        device.write_error = 0;
        assert_fails(ferry_writer_write(writer, data, 0), ENOSPC, "file");
        assert_fails(ferry_writer_submit(writer, &segment, NULL), ENOSPC, "file");
        assert_fails(ferry_writer_close(writer), ENOSPC, "file");
        ferry_writer_free(writer);
        assert_untouched();
    }
}

static void a_failure_that_nobody_waited_for_is_reported_by_close(void **state)
{
    (void)state;
    device.write_error = -EIO;
    for (int bypass = 0; bypass < 2; bypass++) {
        ferry_writer *writer = open_writer(NULL);
        assert_ok(bypass
                      ? ferry_writer_submit(writer, &(ferry_segment){.data = data, .size = 5}, NULL)
                      : ferry_writer_write(writer, data, 5));
        assert_fails(ferry_writer_close(writer), EIO, "file");
        ferry_writer_free(writer);
        assert_untouched();
    }
}

static void whichever_call_fails_the_file_is_old_or_new(void **state)
{
    (void)state;
    for (unsigned skipped = 0, reached = 1; reached; skipped++) {
        put_cold_file("file", "old", 3);
        ferry_writer *writer;
        fail_call(NULL, skipped, ENOSPC);
        int rc = ferry_writer_open(engine, "file", SMALL_RING, &writer);
        if (rc == 0) {
            (void)ferry_writer_write(writer, data, 30000);
            rc = ferry_writer_close(writer);
        }
        ferry_writer_free(writer);
        reached = stop_failing();
        assert_true(reached || rc == 0);
        char first[4];
        const bool is_new = ferry_read_file(engine, "file", first, sizeof first, 0, NULL) == 0;
        assert_true(is_new || rc < 0);
        assert_file_holds("file", is_new ? data : "old", is_new ? 30000 : 3);
        assert_int_equal(count_entries("."), 1);
    }
}

static void an_aborted_or_freed_writer_publishes_nothing(void **state)
{
    (void)state;
    ferry_writer *writer = open_writer(SMALL_RING);
    assert_ok(ferry_writer_write(writer, data, MIB));
    ferry_writer_abort(writer);
    assert_fails(ferry_writer_write(writer, data, 1), ECANCELED, "stopped");
    assert_fails(ferry_writer_close(writer), ECANCELED, "stopped");
    ferry_writer_free(writer);

    writer = open_writer(SMALL_RING);
    assert_ok(ferry_writer_write(writer, data, MIB));
    ferry_writer_free(writer);
    assert_untouched();
}

static void bad_arguments_are_refused_and_cost_nothing(void **state)
{
    (void)state;
    ferry_writer *writer;
    assert_fails(ferry_writer_open(engine, "file", RING(.buffers = 1), &writer), EINVAL, "buffers");
    assert_null(writer);
    assert_fails(ferry_writer_open(engine, "file", RING(.buffer_size = 5000), &writer), EINVAL,
                 "buffer_size");
    assert_fails(ferry_writer_open(engine, "file", RING(.flags = 1), &writer), EINVAL, "flags");
    assert_fails(ferry_writer_open(engine, NULL, NULL, &writer), EINVAL, "path");
    assert_fails(ferry_writer_open(engine, "no/file", NULL, &writer), ENOENT, "no/file");
    assert_fails(ferry_writer_close(NULL), EINVAL, "NULL");

    writer = open_writer(NULL);
    assert_ok(ferry_writer_write(writer, data, 5));
    assert_fails(ferry_writer_write(writer, NULL, 5), EINVAL, "address");
    assert_fails(ferry_writer_submit(writer, &(ferry_segment){.size = 5}, NULL), EINVAL, "address");
    assert_ok(ferry_writer_write(writer, data + 5, 5));
    assert_ok(ferry_writer_close(writer));
    ferry_writer_free(writer);
    assert_file_holds("file", data, 10);
}

enum { THREADS = 4, RECORDS = 10, RECORD_BYTES = 20001 };

static void *write_records(void *writer)
{
    for (int i = 0; i < RECORDS; i++)
        if (ferry_writer_write(writer, data, RECORD_BYTES) < 0)
            return writer;
    return NULL;
}

static void writes_from_several_threads_stay_whole(void **state)
{
    (void)state;
    ferry_writer *writer = open_writer(SMALL_RING);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, write_records, writer), 0);
    for (int i = 0; i < THREADS; i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        assert_null(failed);
    }
    assert_ok(ferry_writer_close(writer));
    ferry_writer_free(writer);
    const size_t size = (size_t)THREADS * RECORDS * RECORD_BYTES;
    for (size_t at = RECORD_BYTES; at < size; at += RECORD_BYTES)
        memcpy(data + at, data, RECORD_BYTES);
    assert_file_holds("file", data, size);
}

static void checksums_of_parts_combine(void **state)
{
    (void)state;
    const size_t cuts[] = {0, 1, 70001, MIB};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        const size_t rest = MIB - cuts[i];
        assert_int_equal(ferry_crc32_combine(ferry_crc32(0, data, cuts[i]),
                                             ferry_crc32(0, data + cuts[i], rest), rest),
                         ferry_crc32(0, data, MIB));
    }
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(any_mix_of_calls_gives_the_bytes_in_order),
        TEST(whole_buffers_reach_the_device_without_another_copy),
        TEST(writes_wait_only_once_the_ring_is_full),
        TEST(a_failed_write_is_reported_by_every_later_call),
        TEST(a_failed_submission_is_reported_by_every_later_call),
        TEST(a_failure_that_nobody_waited_for_is_reported_by_close),
        TEST(whichever_call_fails_the_file_is_old_or_new),
        TEST(an_aborted_or_freed_writer_publishes_nothing),
        TEST(bad_arguments_are_refused_and_cost_nothing),
        TEST(writes_from_several_threads_stay_whole),
        TEST(checksums_of_parts_combine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
