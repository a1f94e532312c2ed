/* Requests on a device that stalls, fails and lies. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/core/file.h"
#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

enum { SIZE = 1 << 20, BLOCK = 64 << 10, DEPTH = 4 };

/* A cold file of SIZE bytes of data, open for writing on the faulty device. */
static ferry_engine *engine;
static ferry_file *file;
static char *data, *other;

static int set_up(void **state)
{
    int rc = enter_scratch(state);
    engine =
        make_faulty_engine(OPTIONS(.threads = 1, .queue_depth = DEPTH, .block_size = BLOCK), 1);
    data = random_bytes(SIZE, 1);
    other = random_bytes(SIZE + 1, 2);
    put_cold_file("file", data, SIZE);
    file = open_file(engine, "file", FERRY_OPEN_WRITE);
    return rc;
}

static int tear_down(void **state)
{
    device.is_stalled = false;
    ferry_file_free(file);
    ferry_engine_free(engine);
    free(data);
    free(other);
    return leave_scratch(state);
}

static void a_time_out_leaves_the_request_running(void **state)
{
    (void)state;
    device.is_stalled = true;
    ferry_request *request;
    assert_ok(ferry_read(file, other, SIZE, 0, &request));
    assert_fails(ferry_request_wait(request, 0), ETIMEDOUT, "still running");
    assert_fails(ferry_request_wait(request, 5 * MILLISECOND_NS), ETIMEDOUT, "still running");
    assert_fails(ferry_file_drain(file, 5 * MILLISECOND_NS), ETIMEDOUT, "still running");
    assert_false(ferry_request_done(request));
    device.is_stalled = false;
    assert_ok(ferry_request_wait(request, INT64_MAX));
    assert_false(ferry_request_cancel(request));
    assert_ok(finish(request));
    assert_memory_equal(other, data, SIZE);
}

static void a_cancelled_request_ends_once_the_device_lets_go(void **state)
{
    (void)state;
    device.is_stalled = true;
    ferry_request *running, *queued, *last;
    char untouched[] = "untouched", tail[9];
    assert_ok(ferry_read(file, other, SIZE, 0, &running));
    await_queued(DEPTH);
    assert_ok(ferry_write(file, untouched, 9, SIZE - 9, &queued));
    assert_ok(ferry_read(file, tail, 9, SIZE - 9, &last));

    assert_true(ferry_request_cancel(queued));
    assert_true(ferry_request_done(queued));
    assert_true(ferry_request_cancel(running));
    assert_fails(ferry_request_wait(running, 5 * MILLISECOND_NS), ETIMEDOUT, "");
    device.is_stalled = false;
    assert_fails(finish(running), ECANCELED, "file: the read was cancelled");
    assert_ok(finish(last));
    assert_memory_equal(tail, data + SIZE - 9, 9);
    assert_int_equal(stats_of(engine).device_requests, DEPTH + 1);
    assert_ok(ferry_file_close(file));
    assert_fails(finish(queued), ECANCELED, "the write was cancelled");
    assert_file_holds("file", data, SIZE);
}

static void a_small_cached_read_needs_no_worker(void **state)
{
    (void)state;
    device.is_stalled = !IS_EMULATED; /* qemu-user has no preadv2, so there a worker does it. */
    assert_file_holds("file", data, SIZE);
    ferry_request *request;
    assert_ok(ferry_read(file, other + 1, 5000, 7, &request));
    assert_true(IS_EMULATED || ferry_request_done(request));
    assert_ok(finish(request));
    assert_memory_equal(other + 1, data + 7, 5000);
    assert_int_equal(stats_of(engine).cached_bytes, 5000);
}

static void a_small_cold_read_asks_the_page_cache_once(void **state)
{
    (void)state;
    fail_call("syscall", 1, ENOSYS); /* With this device, only cachestat is called that way. */
    assert_ok(read_now(file, other, FERRY_UNIT, 0));
    assert_false(stop_failing());
    assert_memory_equal(other, data, FERRY_UNIT);
    assert_int_equal(stats_of(engine).cached_bytes, 0);
}

static void the_queue_stays_full_across_requests(void **state)
{
    (void)state;
    device.is_stalled = true;
    for (size_t at = 0; at < SIZE; at += FERRY_UNIT)
        assert_ok(ferry_read(file, other + at, FERRY_UNIT, at, NULL));
    await_queued(DEPTH);
    device.is_stalled = false;
    assert_ok(ferry_file_drain(file, FERRY_FOREVER));
    assert_memory_equal(other, data, SIZE);
}

static void order_holds_far_past_the_admission_window(void **state)
{
    (void)state;
    enum { ROUNDS = 400 };
    device.is_stalled = true;
    for (size_t i = 0; i < ROUNDS; i++) {
        assert_ok(ferry_write(file, data + 8 * i, 8, 4092, NULL));
        assert_ok(ferry_read(file, other + 8 * i, 8, 4092, NULL));
    }
    device.is_stalled = false;
    assert_ok(ferry_file_close(file));
    assert_memory_equal(other, data, (size_t)8 * ROUNDS);
}

static void small_neighbours_share_device_requests(void **state)
{
    (void)state;
    enum { COUNT = 1000, EACH = 1000 };
    static ferry_segment segments[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        segments[i] = (ferry_segment){other + i * EACH, EACH, (COUNT - 1 - i) * EACH, NULL};
    ferry_request *request;
    assert_ok(ferry_write_many(file, segments, COUNT, NULL, &request));
    assert_ok(finish(request));
    assert_int_equal(stats_of(engine).device_requests, 16 + 2);
    assert_ok(ferry_read_many(file, segments, COUNT, NULL, &request));
    assert_ok(finish(request));
    assert_int_equal(stats_of(engine).device_requests, 16 + 2 + 16);
}

static void a_device_error_names_errno_path_and_offset(void **state)
{
    (void)state;
    device.error_offset = 3 * BLOCK + 5;
    device.read_error = -EIO;
    assert_fails(read_now(file, other + 1, SIZE, 0), EIO, "file: cannot read 65536 bytes at");
    assert_string_equal(ferry_last_error()->path, "file");
    assert_int_equal(ferry_last_error()->offset, 3 * BLOCK);
    /* An edge that can't be read is not written. */
    assert_fails(write_now(file, other, 10, device.error_offset), EIO, "cannot read");
    assert_file_holds("file", data, SIZE);

    device.write_error = -ETIMEDOUT;
    assert_fails(write_now(file, data, SIZE, 0), EIO, "timed out");
    device.read_error = device.write_error = 0;
    assert_ok(read_now(file, other + 1, SIZE, 0));
    assert_ok(ferry_file_close(file));
}

static void short_and_interrupted_transfers_are_completed(void **state)
{
    (void)state;
    device.is_erratic = true;
    assert_ok(write_now(file, other + 1, SIZE, 0));
    assert_ok(read_now(file, data, SIZE, 0));
    assert_memory_equal(data, other + 1, SIZE);
    assert_true(stats_of(engine).retries > 0);
}

static void a_device_that_makes_no_progress_is_given_up_on(void **state)
{
    (void)state;
    device.moves_nothing = true;
    assert_fails(write_now(file, other, BLOCK, 0), EIO, "cannot write");
    assert_fails(read_now(file, other, BLOCK, 0), EIO, "cannot read");
}

static void a_broken_queue_fails_its_requests_and_is_replaced(void **state)
{
    (void)state;
    device.submit_error = -EINVAL;
    assert_fails(read_now(file, other, SIZE, 0), EINVAL, "cannot read");
    device.reap_error = -EBADFD;
    assert_fails(read_now(file, other, SIZE, 0), EBADFD, "cannot read");
    assert_ok(read_now(file, other, SIZE, 0));
    assert_memory_equal(other, data, SIZE);
}

static void a_refused_guess_at_direct_io_falls_back_to_the_cache(void **state)
{
    (void)state;
    file->direct_rules.confirmed = false;
    device.submit_error = -EINVAL;
    assert_ok(write_now(file, other, SIZE - 3, 3));
    assert_true(stats_of(engine).cached_bytes > 0);
    assert_false(fcntl(file->fd, F_GETFL) & O_DIRECT);
    memcpy(data + 3, other, SIZE - 3);
    assert_file_holds("file", data, SIZE);
}

static void validation_catches_a_lying_device(void **state)
{
    (void)state;
    device.corrupts = true;
    ferry_segment segment = {other, BLOCK, BLOCK, NULL};
    ferry_request *request;
    assert_ok(ferry_read_many(file, &segment, 1, VALIDATE, &request));
    assert_fails(finish(request), EIO, "differ at offset 65536");
    assert_ok(ferry_write_many(file, &segment, 1, VALIDATE, &request));
    assert_fails(finish(request), EIO, "differ at offset 65536");
}

static void a_failed_write_that_nobody_waited_for_is_reported_once(void **state)
{
    (void)state;
    device.write_error = -ENOSPC;
    assert_fails(write_now(file, other, BLOCK, 0), ENOSPC, "file");
    assert_ok(ferry_file_sync(file));
    assert_ok(ferry_write(file, other, BLOCK, 0, NULL));
    assert_fails(ferry_file_sync(file), ENOSPC, "file: cannot write");
    assert_ok(ferry_file_sync(file));
    assert_ok(ferry_write(file, other, BLOCK, 0, NULL));
    assert_fails(ferry_file_close(file), ENOSPC, "file: cannot write");
    assert_ok(ferry_file_close(file));
}

static void a_failed_fsync_is_final(void **state)
{
    (void)state;
    fail_call("fsync", 0, EIO);
    assert_fails(ferry_file_sync(file), EIO, "cannot sync");
    assert_fails(ferry_file_sync(file), EIO, "cannot sync");
    assert_fails(ferry_file_close(file), EIO, "cannot sync");
}

static void a_new_name_is_synced_once(void **state)
{
    (void)state;
    ferry_file *made = open_file(engine, "made", CREATE);
    start_trace();
    assert_ok(ferry_file_sync(made));
    assert_ok(ferry_file_sync(made));
    assert_string_equal(stop_trace(), "fsync(file) fsync(directory) fsync(file)");
    fail_call("close", 0, EDQUOT);
    assert_fails(ferry_file_close(made), EDQUOT, "made: cannot close");
    ferry_file_free(made);
}

static void reading_past_the_end_gives_both_sizes(void **state)
{
    (void)state;
    assert_fails(read_now(file, other, SIZE + 1, 0), ENODATA, "has 1048576 bytes");
    assert_non_null(strstr(ferry_last_error()->message, "1048577"));
    assert_int_equal(ferry_last_error()->kind, FERRY_ERROR_END_OF_FILE);
    assert_int_equal(truncate("file", 5000), 0);
    assert_fails(read_now(file, other, SIZE, 0), ENODATA, "has 5000 bytes");
    /* The handle's idea of the size is stale, and must not leave padding behind. */
    assert_ok(write_now(file, data + 5000, 10, 5000));
    assert_file_holds("file", data, 5010);
}

static void a_read_only_destination_is_an_error_on_both_paths(void **state)
{
    (void)state;
    char *locked = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_fails(read_now(file, locked + 1, 100, 0), EFAULT, "not writable");
    assert_fails(read_now(file, locked, BLOCK, 0), EFAULT, "cannot read");
    munmap(locked, SIZE);
}

static void cancel_request(void *request)
{
    ferry_request_cancel(request);
}

static void a_source_whose_file_was_cut_short_is_an_error(void **state)
{
    (void)state;
    put_cold_file("source", data, SIZE);
    int fd = open("source", O_RDWR);
    char *mapped = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, fd, 0);
    assert_int_equal(ftruncate(fd, 5000), 0);
    assert_fails(write_now(file, mapped + 1, BLOCK, 0), EFAULT, "not readable");
    assert_ok(write_now(file, mapped + 1, 4999, 1));
    munmap(mapped, SIZE);
    close(fd);
}

static void a_large_request_lets_a_later_one_through(void **state)
{
    (void)state;
    const size_t large = 96 * MIB;
    void *into;
    assert_ok(ferry_buffer_alloc(large, &into));
    assert_int_equal(truncate("file", (off_t)large), 0);
    ferry_file *reader = open_file(engine, "file", FERRY_OPEN_READ);
    device.is_stalled = true;
    device.error_offset = large / 2;
    device.read_error = -EIO;
    ferry_request *first, *later;
    assert_ok(ferry_read(reader, into, large, 0, &first));
    assert_ok(ferry_read(reader, other, BLOCK, 0, &later));
    /* If the later one ends first, its callback cancels the other before the bad block. */
    assert_ok(ferry_request_on_done(later, cancel_request, first));
    device.is_stalled = false;
    assert_fails(ferry_request_wait(first, FERRY_FOREVER), ECANCELED, "");
    assert_ok(finish(later));
    close_file(reader);
    ferry_engine_free(engine); /* Joins the worker that makes the callback. */
    ferry_file_free(file);
    engine = NULL;
    file = NULL;
    ferry_request_free(first);
    ferry_buffer_free(into, large);
}

static void offsets_past_4_gib_work_and_leave_a_hole(void **state)
{
    (void)state;
    const uint64_t far = 5 * FERRY_GIB + 1;
    assert_ok(write_now(file, data, SIZE, far));
    assert_ok(read_now(file, other, SIZE, far));
    assert_memory_equal(other, data, SIZE);
    struct stat status;
    assert_int_equal(stat("file", &status), 0);
    assert_int_equal(status.st_size, far + SIZE);
    assert_true((uint64_t)status.st_blocks * 512 < 16 * MIB);
}

static void growth_that_fails_leaves_the_size_alone(void **state)
{
    (void)state;
    fail_call("fallocate", 0, ENOSPC);
    assert_fails(write_now(file, other, SIZE, SIZE), ENOSPC, "cannot grow");

    /* SIGXFSZ is not ignored here, and must not arrive. */
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){SIZE + 100, before.rlim_max});
    int too_long = write_now(file, other, SIZE, SIZE);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, before.rlim_max});
    int across_limit = write_now(file, data, BLOCK, 0);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(too_long, -EFBIG);
    assert_int_equal(across_limit, -EFBIG);
    assert_file_holds("file", data, SIZE);
}

static void count_call(void *calls)
{
    ++*(_Atomic int *)calls;
}

static void callbacks_are_made_once_and_requests_outlive_their_engine(void **state)
{
    (void)state;
    _Atomic int calls = 0;
    device.is_stalled = true;
    ferry_request *request;
    assert_ok(ferry_read(file, other, SIZE, 0, &request));
    assert_ok(ferry_request_on_done(request, count_call, &calls));
    assert_fails(ferry_request_on_done(request, count_call, &calls), EBUSY, "already");
    assert_int_equal(calls, 0);
    ferry_engine_free(engine);
    device.is_stalled = false;
    ferry_file_free(file);
    engine = NULL;
    file = NULL;
    assert_int_equal(calls, 1);
    assert_ok(ferry_request_on_done(request, count_call, &calls));
    assert_int_equal(calls, 2);
    assert_false(ferry_request_cancel(request));
    assert_ok(finish(request));
}

static void bad_calls_are_refused(void **state)
{
    (void)state;
    ferry_file *refused;
    assert_fails(ferry_file_open(engine, "missing", 0, &refused), ENOENT, "missing: cannot open");
    assert_fails(ferry_file_open(engine, ".", 0, &refused), EISDIR, "Is a directory");
    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_fails(ferry_file_open(engine, "fifo", 0, &refused), EINVAL, "FIFO");
    assert_fails(ferry_file_open(engine, "file", FERRY_OPEN_TRUNCATE, &refused), EINVAL, "flags");
    assert_fails(ferry_file_open(engine, NULL, 0, &refused), EINVAL, "path is NULL");
    assert_fails(read_now(NULL, other, 1, 0), EINVAL, "file is NULL");
    assert_fails(read_now(file, NULL, 1, 0), EINVAL, "address");
    assert_fails(write_now(file, other, 2, UINT64_MAX), EINVAL, "past 2^62");
    assert_fails(write_now(file, other, SIZE_MAX, 2), EINVAL, "past 2^62");

    ferry_file *reader = open_file(engine, "file", FERRY_OPEN_READ);
    assert_fails(write_now(reader, other, 1, 0), EBADF, "reading only");
    assert_ok(ferry_file_close(reader));
    assert_fails(read_now(reader, other, 1, 0), EBADF, "closed");
    assert_fails(ferry_file_sync(reader), EBADF, "closed");
    ferry_file_free(reader);
    assert_file_holds("file", data, SIZE);
}

int main(void)
{
#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(a_time_out_leaves_the_request_running),
        TEST(a_cancelled_request_ends_once_the_device_lets_go),
        TEST(a_small_cached_read_needs_no_worker),
        TEST(a_small_cold_read_asks_the_page_cache_once),
        TEST(the_queue_stays_full_across_requests),
        TEST(order_holds_far_past_the_admission_window),
        TEST(small_neighbours_share_device_requests),
        TEST(a_device_error_names_errno_path_and_offset),
        TEST(short_and_interrupted_transfers_are_completed),
        TEST(a_device_that_makes_no_progress_is_given_up_on),
        TEST(a_broken_queue_fails_its_requests_and_is_replaced),
        TEST(a_refused_guess_at_direct_io_falls_back_to_the_cache),
        TEST(validation_catches_a_lying_device),
        TEST(a_failed_write_that_nobody_waited_for_is_reported_once),
        TEST(a_failed_fsync_is_final),
        TEST(a_new_name_is_synced_once),
        TEST(reading_past_the_end_gives_both_sizes),
        TEST(a_read_only_destination_is_an_error_on_both_paths),
        TEST(a_source_whose_file_was_cut_short_is_an_error),
        TEST(a_large_request_lets_a_later_one_through),
        TEST(offsets_past_4_gib_work_and_leave_a_hole),
        TEST(growth_that_fails_leaves_the_size_alone),
        TEST(callbacks_are_made_once_and_requests_outlive_their_engine),
        TEST(bad_calls_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
