/* GPU memory on both paths, against the simulated driver: order, paths and layouts. */
#include <unistd.h>

#include "engine/core/file.h"
#include "gpu/cuda.h"
#include "support/faulty_device.h"
#include "support/gpu.h"

enum { SIZE = (1 << 20) + 777 };
static const ferry_switch both_paths[] = {FERRY_OFF, FERRY_ON};

static ferry_engine *engine_with(ferry_switch gds)
{
    return make_engine(OPTIONS(.gds = gds, .direct = FERRY_ON, .threads = 2,
                               .block_size = 256 * KIB, .staging_bytes = MIB));
}

static void each_byte_counts_under_the_path_that_it_took(void **state)
{
    (void)state;
    for (size_t path = 0; path < 2; path++) {
        fake_gpu_reset();
        fake_gpu_set("gds_delay_us", 5000);
        fake_gpu_set("latency_us", 2000);
        ferry_engine *engine = engine_with(both_paths[path]);
        ferry_file *file = open_file(engine, "file", CREATE);
        char *source = random_gpu_bytes(0, SIZE, 1), *target = random_gpu_bytes(1, SIZE, 2);
        assert_ok(write_from_gpu(file, source, SIZE, 0));
        assert_ok(read_to_gpu(file, target, SIZE, 0));
        assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));

        const ferry_stats stats = stats_of(engine);
        assert_int_equal(stats.gds_bytes, path ? 2 * MIB : 0);
        assert_int_equal(stats.gds_bytes, fake_gpu_count("cufile_bytes"));
        assert_int_equal(stats.staged_bytes + stats.cached_bytes, fake_gpu_count("copied_bytes"));
        assert_int_equal(stats.gds_bytes + stats.staged_bytes + stats.cached_bytes, 2 * SIZE);
        assert_int_equal(fake_gpu_count("pageable_bytes"), 0);
        assert_in_range(fake_gpu_count("pinned_bytes"), 1, MIB);
        assert_true(fake_gpu_count(path ? "peak_cufile_running" : "peak_queued_copies") >= 2);
        assert_int_equal(fake_gpu_count("cuFileHandleRegister"), path);
        assert_string_equal(ferry_engine_gds_reason(engine), "");
        assert_ok(ferry_file_close(file));
        assert_int_equal(fake_gpu_count("registered_files"), 0);
        ferry_file_free(file);
        assert_file_holds("file", fake_gpu_peek(source), SIZE);
        ferry_engine_free(engine);
        fake_gpu_free(source);
        fake_gpu_free(target);
    }
}

/* Whether a write saves what the kernels before it produce, and a read waits for their reads. */
static bool transfers_follow(ferry_switch gds, void *stream, int64_t stall_ms)
{
    ferry_engine *engine = engine_with(gds);
    char *old = random_bytes(SIZE, 1);
    put_cold_file("file", old, SIZE);
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    char *input = random_gpu_bytes(1, SIZE, 2), *output = random_gpu_bytes(1, SIZE, 3);
    char *expected = random_bytes(SIZE, 2);
    ferry_request *read, *write;

    fake_gpu_stall(1, stream);
    fake_gpu_launch_copy(stream, output, input, SIZE);
    assert_ok(ferry_read_many(file, &(ferry_segment){input, SIZE, 0, ON_GPU(stream)}, 1, 0, &read));
    assert_ok(
        ferry_write_many(file, &(ferry_segment){output, SIZE, SIZE, ON_GPU(stream)}, 1, 0, &write));
    ferry_request_wait(read, stall_ms * MILLISECOND_NS);
    ferry_request_wait(write, stall_ms * MILLISECOND_NS);
    fake_gpu_resume();
    assert_ok(finish(read));
    assert_ok(finish(write));
    fake_gpu_synchronize(1, stream);

    char *saved = random_bytes(SIZE, 4);
    assert_ok(read_now(file, saved, SIZE, SIZE));
    const bool is_right = gpu_holds(input, old, SIZE) && gpu_holds(output, expected, SIZE) &&
                          memcmp(saved, expected, SIZE) == 0;
    close_file(file);
    ferry_engine_free(engine);
    fake_gpu_free(input);
    fake_gpu_free(output);
    free(old);
    free(expected);
    free(saved);
    return is_right;
}

static void transfers_follow_the_callers_stream(void **state)
{
    (void)state;
    void *const streams[] = {NULL, fake_gpu_stream(1), (void *)2 /* The thread's default. */};
    for (size_t path = 0; path < 2; path++)
        for (size_t i = 0; i < COUNT_OF(streams); i++)
            assert_true(transfers_follow(both_paths[path], streams[i], 30));
}

static bool fails_when_events_lie(void *gds)
{
    fake_gpu_set("events_lie", 1);
    return !transfers_follow(*(const ferry_switch *)gds, fake_gpu_stream(1), 20000);
}

/* It forks, so it runs before this process has used the driver. */
static void the_test_of_order_fails_without_the_waits(void **state)
{
    (void)state;
    for (size_t path = 0; CAN_FORK && path < 2; path++)
        assert_child_passed(start_child(fails_when_events_lie, (void *)&both_paths[path]));
}

static bool touches_only_its_own_gpu(void *unused)
{
    (void)unused;
    fake_gpu_set("devices", 8);
    ferry_engine *engine = engine_with(FERRY_DEFAULT);
    ferry_file *file = open_file(engine, "file", CREATE);
    char *data = random_gpu_bytes(3, SIZE, 1);
    assert_ok(write_from_gpu(file, data, SIZE, 0));
    assert_ok(read_to_gpu(file, data, 4096, 0));
    assert_int_equal(fake_gpu_count("contexts_made"), 1 << 3);
    assert_int_equal(fake_gpu_count("cuFileDriverOpen"), 0);
    assert_non_null(strstr(ferry_engine_gds_reason(engine), "not asked for"));

    assert_ok(ferry_gpu_register(data, SIZE));
    assert_ok(read_to_gpu(file, data, SIZE, 0));
    return stats_of(engine).gds_bytes == MIB && fake_gpu_count("contexts_made") == 0xFF;
}

/* It forks too. */
static void cufile_is_opened_only_when_asked_for(void **state)
{
    (void)state;
    if (CAN_FORK)
        assert_child_passed(start_child(touches_only_its_own_gpu, NULL));
}

static void blocked_cufile_calls_fill_the_queue_and_hold_up_nothing_else(void **state)
{
    (void)state;
    enum { LARGE = 16 << 20, DEPTH = 16, FOR_CUFILE = 14 };
    for (unsigned threads = 1; threads <= 2; threads++) {
        ferry_engine *engine =
            make_engine(OPTIONS(.gds = FERRY_ON, .direct = FERRY_ON, .threads = threads,
                                .queue_depth = DEPTH / threads, .block_size = 256 * KIB));
        ferry_file *file = open_file(engine, "file", CREATE);
        char *data = random_gpu_bytes(0, LARGE, 1), *host = random_bytes(SIZE, 2);
        ferry_request *request;
        fake_gpu_set("gds_hangs", 1);
        assert_ok(ferry_write_many(file, &(ferry_segment){data, LARGE, 2 * MIB, ON_GPU(NULL)}, 1,
                                   NULL, &request));
        for (int tries = 0; fake_gpu_count("cufile_running") < FOR_CUFILE && tries < 30000; tries++)
            usleep(1000);
        assert_int_equal(fake_gpu_count("cufile_running"), FOR_CUFILE);
        assert_ok(write_now(file, host, SIZE, 0));
        assert_ok(read_now(file, host, SIZE, 0));
        assert_false(ferry_request_done(request));
        fake_gpu_set("gds_hangs", 0);
        assert_ok(finish(request));
        assert_int_equal(fake_gpu_count("peak_cufile_running"), FOR_CUFILE);
        assert_int_equal(stats_of(engine).gds_bytes, LARGE);
        close_file(file);
        ferry_engine_free(engine);
        fake_gpu_free(data);
        free(host);
    }
}

static void a_larger_alignment_than_was_known_is_survived(void **state)
{
    (void)state;
    char *source = random_gpu_bytes(0, SIZE, 1), *target = fake_gpu_alloc(1, SIZE, false);
    assert_ok(ferry_gpu_register(source, SIZE));
    fake_gpu_set("gds_alignment", 64 * KIB);
    for (int turn = 0; turn < 4; turn++) {
        ferry_engine *engine =
            make_faulty_engine(OPTIONS(.gds = turn % 2 ? FERRY_OFF : FERRY_DEFAULT, .threads = 1,
                                       .block_size = MIB, .staging_bytes = MIB),
                               1);
        device.direct_alignment = 64 * KIB;
        for (int reads = 0; reads < 2; reads++) {
            ferry_file *file =
                open_file(engine, "file", reads ? FERRY_OPEN_READ : FERRY_OPEN_REPLACE);
            file->direct_rules.confirmed = false;
            file->prefers_cache = false;
            fill_random(fake_gpu_peek(target), SIZE, 2);
            const uint64_t offset = turn < 2 ? 4096 : 12345;
            assert_ok(reads ? read_to_gpu(file, target, SIZE, offset)
                            : write_from_gpu(file, source, SIZE, offset));
            assert_false(file->is_direct);
            close_file(file);
        }
        assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));
        ferry_engine_free(engine);
    }
    assert_true(fake_gpu_count("cuFileRead") && fake_gpu_count("cuFileWrite"));
    assert_ok(ferry_gpu_release(source));
    fake_gpu_free(source);
    fake_gpu_free(target);
}

static void a_busy_stream_holds_up_only_its_own_requests(void **state)
{
    (void)state;
    for (size_t path = 0; path < 2; path++) {
        ferry_engine *engine = make_engine(OPTIONS(.gds = both_paths[path], .threads = 1));
        ferry_file *file = open_file(engine, "file", CREATE);
        char *data = random_gpu_bytes(0, SIZE, 1);
        void *side = fake_gpu_stream(0);
        ferry_request *held;
        fake_gpu_stall(0, NULL);
        assert_ok(ferry_write_many(file, &(ferry_segment){data, SIZE, 8 * MIB, ON_GPU(NULL)}, 1,
                                   NULL, &held));
        assert_ok(
            move_now(ferry_write_many, file, (ferry_segment){data, SIZE, 0, ON_GPU(side)}, 0));
        assert_ok(write_now(file, "host", 4, 4 * MIB));
        assert_true(ferry_request_cancel(held));
        assert_fails(finish(held), ECANCELED, "");
        fake_gpu_resume();
        close_file(file);
        ferry_engine_free(engine);
        fake_gpu_free(data);
    }
}

static ferry_engine *watched_engine;
static CUresult (*real_destroy_event)(CUevent);
static _Atomic int destroyed_locked, destroyed_unlocked;

static CUresult destroy_event(CUevent event)
{
    /* Another thread holds it only for a moment. This one would hold it throughout. */
    const struct timespec deadline = {.tv_sec = time(NULL) + 20};
    if (pthread_mutex_timedlock(&watched_engine->lock, &deadline) == 0) {
        pthread_mutex_unlock(&watched_engine->lock);
        destroyed_unlocked++;
    } else {
        destroyed_locked++;
    }
    return real_destroy_event(event);
}

static void cancelling_calls_the_driver_outside_the_engines_lock(void **state)
{
    (void)state;
    watched_engine = make_engine(OPTIONS(.gds = FERRY_OFF, .threads = 1));
    ferry_file *file = open_file(watched_engine, "file", CREATE);
    char *data = random_gpu_bytes(0, SIZE, 1);
    assert_ok(write_from_gpu(file, data, SIZE, 0));
    real_destroy_event = ferry_cuda.cuEventDestroy_v2;
    ferry_cuda.cuEventDestroy_v2 = destroy_event;
    fake_gpu_stall(0, NULL);
    /* The second waits for the first, so it ends on this thread. */
    ferry_request *requests[2];
    for (size_t i = 0; i < 2; i++)
        assert_ok(ferry_write_many(file, &(ferry_segment){data, SIZE, 0, ON_GPU(NULL)}, 1, NULL,
                                   &requests[i]));
    for (size_t i = 2; i--;) {
        assert_true(ferry_request_cancel(requests[i]));
        assert_fails(finish(requests[i]), ECANCELED, "");
    }
    fake_gpu_resume();
    close_file(file);
    ferry_engine_free(watched_engine);
    ferry_cuda.cuEventDestroy_v2 = real_destroy_event;
    fake_gpu_free(data);
    assert_int_equal(destroyed_locked, 0);
    assert_int_equal(destroyed_unlocked, 2);
}

static void later_work_on_the_stream_is_not_waited_for(void **state)
{
    (void)state;
    ferry_engine *engine = engine_with(FERRY_OFF);
    ferry_file *file = open_file(engine, "file", CREATE);
    char *data = random_gpu_bytes(0, SIZE, 1);
    ferry_request *request;
    assert_ok(
        ferry_write_many(file, &(ferry_segment){data, SIZE, 0, ON_GPU(NULL)}, 1, 0, &request));
    fake_gpu_stall(0, NULL);
    assert_ok(finish(request));
    fake_gpu_resume();
    close_file(file);
    ferry_engine_free(engine);
    fake_gpu_free(data);
}

static void a_cancelled_request_leaves_no_copy_behind(void **state)
{
    (void)state;
    fake_gpu_set("latency_us", 20000);
    ferry_engine *engine = engine_with(FERRY_OFF);
    char *data = random_gpu_bytes(0, SIZE, 1);
    put_cold_file("file", fake_gpu_peek(data), SIZE);
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    for (int writes = 0; writes < 2; writes++) {
        ferry_request *request;
        assert_ok((writes ? ferry_write_many : ferry_read_many)(
            file, &(ferry_segment){data, SIZE, 0, ON_GPU(NULL)}, 1, NULL, &request));
        while (!fake_gpu_count("queued_copies") && !ferry_request_done(request))
            usleep(100);
        const int expected = ferry_request_cancel(request) ? -ECANCELED : 0;
        assert_int_equal(finish(request), expected);
        assert_int_equal(fake_gpu_count("queued_copies"), 0);
    }
    ferry_file_free(file);
    ferry_engine_free(engine);
    fake_gpu_free(data);
}

static void a_store_stripes_gpu_memory_on_either_path(void **state)
{
    (void)state;
    for (size_t path = 0; path < 2; path++) {
        ferry_engine *engine = engine_with(both_paths[path]);
        ferry_store *store;
        assert_ok(ferry_store_create(engine, (const char *[]){".", ".", "."}, 3, NULL, &store));
        char *source = random_gpu_bytes(0, SIZE, 1), *target = random_gpu_bytes(0, SIZE, 2);
        ferry_request *request;
        assert_ok(
            ferry_store_put(store, "k", 1, &(ferry_segment){source, SIZE, 0, ON_GPU(NULL)}, NULL));
        assert_ok(ferry_store_get(store, "k", 1, &(ferry_segment){target, SIZE, 0, ON_GPU(NULL)},
                                  &request));
        assert_ok(finish(request));
        assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));
        assert_int_equal(stats_of(engine).written_bytes, SIZE);
        assert_int_equal(stats_of(engine).gds_bytes > 0, both_paths[path] != FERRY_OFF);
        ferry_store_free(store);
        ferry_engine_free(engine);
        fake_gpu_free(source);
        fake_gpu_free(target);
    }
}

static void checksums_are_kept_on_either_path(void **state)
{
    (void)state;
    for (size_t path = 0; path < 2; path++) {
        ferry_engine *engine = engine_with(both_paths[path]);
        ferry_file *file = open_file(engine, "file", CREATE);
        char *source = random_gpu_bytes(0, SIZE, 1), *target = random_gpu_bytes(1, SIZE, 2);
        const uint32_t expected = ferry_crc32(0, fake_gpu_peek(source), SIZE);
        uint32_t written = 0, read = 0;
        ferry_transfer_options options = {.struct_size = sizeof options, .checksums = &written};
        assert_ok(move_now(ferry_write_many, file, (ferry_segment){source, SIZE, 5, ON_GPU(NULL)},
                           &options));
        options.checksums = &read;
        assert_ok(move_now(ferry_read_many, file, (ferry_segment){target, SIZE, 5, ON_GPU(NULL)},
                           &options));
        assert_int_equal(written, expected);
        assert_int_equal(read, expected);
        assert_true(gpu_holds(target, fake_gpu_peek(source), SIZE));
        close_file(file);
        ferry_engine_free(engine);
        fake_gpu_free(source);
        fake_gpu_free(target);
    }
}

/* The same layout over host memory is the reference. */
static void compare_layout(ferry_file *file, uint64_t seed)
{
    enum { ROOM = 1 << 20, MOST = 4 };
    const size_t item = (size_t)1 << random_below(&seed, 4),
                 dimensions = 1 + random_below(&seed, MOST);
    size_t order[MOST] = {0, 1, 2, 3}, size = item;
    int64_t shape[MOST], strides[MOST], step = (int64_t)item, start = 0;
    bool overlaps = false;
    for (size_t i = 0; i < dimensions; i++) {
        const size_t pick = i + random_below(&seed, dimensions - i), axis = order[pick];
        order[pick] = order[i];
        shape[axis] = 1 + (int64_t)random_below(&seed, dimensions == MOST ? 9 : 16);
        step *= 1 + (random_below(&seed, 3) == 0);
        strides[axis] = random_below(&seed, 5) ? step : -step;
        if (random_below(&seed, 10) == 0) { /* A broadcast, or a sliding window. */
            strides[axis] = (int64_t)(random_below(&seed, 2) * item);
            overlaps = true;
        }
        start += strides[axis] < 0 ? (shape[axis] - 1) * step : 0;
        step *= shape[axis];
        size *= (size_t)shape[axis];
    }
    const ferry_layout on_gpu =
        *ON_GPU(NULL, .item_size = item, .dimensions = dimensions, .shape = shape,
                .strides = strides, .sign_bytes = random_below(&seed, 3) ? 0 : 1U << (item - 1));
    ferry_layout on_host = on_gpu;
    on_host.device_type = FERRY_DEVICE_HOST;
    char *host = random_bytes(ROOM, seed), *gpu = random_gpu_bytes((int)(seed % 2), ROOM, seed);
    char *from_host = random_bytes(size, 1), *from_gpu = random_bytes(size, 2);
    const ferry_segment theirs = {host + start, size, 3, &on_host};
    const ferry_segment ours = {gpu + start, size, 3, &on_gpu};

    assert_ok(move_now(ferry_write_many, file, ours, VALIDATE));
    assert_ok(read_now(file, from_gpu, size, 3));
    assert_ok(move_now(ferry_write_many, file, theirs, NULL));
    assert_ok(read_now(file, from_host, size, 3));
    assert_memory_equal(from_gpu, from_host, size);

    if (!overlaps) {
        fill_random(from_host, size, seed + 1);
        assert_ok(write_now(file, from_host, size, 3));
        assert_ok(move_now(ferry_read_many, file, theirs, NULL));
        assert_ok(move_now(ferry_read_many, file, ours, VALIDATE));
    }
    assert_true(gpu_holds(gpu, host, ROOM));
    fake_gpu_free(gpu);
    free(host);
    free(from_host);
    free(from_gpu);
}

static void strided_memory_moves_as_it_does_on_the_host(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(OPTIONS(.block_size = 8 * KIB, .gds = FERRY_ON));
    ferry_file *file = open_file(engine, "file", CREATE);
    for (uint64_t seed = 0; seed < (IS_SLOW ? 20 : 200); seed++)
        compare_layout(file, seed);
    assert_true(fake_gpu_count("cuMemcpy2DAsync_v2") > 0);
    close_file(file);
    ferry_engine_free(engine);
}

static int64_t take_copy_count(void)
{
    const int64_t count = fake_gpu_count("cuMemcpy2DAsync_v2") +
                          fake_gpu_count("cuMemcpyHtoDAsync_v2") +
                          fake_gpu_count("cuMemcpyDtoHAsync_v2");
    fake_gpu_reset();
    return count;
}

static void a_permuted_tensor_takes_a_few_copies(void **state)
{
    (void)state;
    enum { WEIGHT = 256 * 256 * 9 * 4 };
    static const struct {
        int64_t shape[4], strides[4];
    } cases[] = {{{256, 256, 3, 3}, {9216, 4, 3072, 1024}}, /* channels_last */
                 {{1, 1, 768, 768}, {0, 0, 4, 3072}}};      /* transposed */
    ferry_engine *engine = make_engine(NULL);
    char *data = random_gpu_bytes(0, WEIGHT, 1), *target = fake_gpu_alloc(0, WEIGHT, false);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE);
        const ferry_layout *layout = ON_GPU(NULL, .item_size = 4, .dimensions = 4,
                                            .shape = cases[i].shape, .strides = cases[i].strides);
        memset(fake_gpu_peek(target), 0, WEIGHT);
        assert_ok(move_now(ferry_write_many, file, (ferry_segment){data, WEIGHT, 0, layout}, NULL));
        assert_in_range(take_copy_count(), 1, 16);
        assert_ok(
            move_now(ferry_read_many, file, (ferry_segment){target, WEIGHT, 0, layout}, NULL));
        assert_in_range(take_copy_count(), 1, 16);
        assert_true(gpu_holds(target, fake_gpu_peek(data), WEIGHT));
        ferry_file_free(file);
    }
    ferry_engine_free(engine);
    fake_gpu_free(data);
    fake_gpu_free(target);
}

static void programs_without_a_toolkit_can_make_and_fill_memory(void **state)
{
    (void)state;
    int count = 0;
    void *data;
    char back[6] = "";
    assert_ok(ferry_gpu_count(&count));
    assert_int_equal(count, 2);
    assert_fails(ferry_gpu_alloc(2, 1, &data), EINVAL, "no GPU 2");
    assert_fails(ferry_gpu_alloc(0, (size_t)1 << 40, &data), ENOMEM, "OUT_OF_MEMORY");
    assert_ok(ferry_gpu_alloc(1, 6, &data));
    assert_int_equal(fake_gpu_count("devices_used"), 2);
    assert_ok(ferry_gpu_copy(data, "ferry", 6));
    assert_true(gpu_holds(data, "ferry", 6));
    assert_ok(ferry_gpu_copy(back, data, 6));
    assert_string_equal(back, "ferry");
    assert_fails(ferry_gpu_copy(data, "too long", 9), EINVAL, "past the end");
    assert_fails(ferry_gpu_copy(back, "host", 4), EINVAL, "GPU memory on one side");
    ferry_gpu_free(data);
    ferry_gpu_free(NULL);
}

static void a_checkpoint_is_written_from_the_gpu_and_the_host(void **state)
{
    (void)state;
    for (size_t path = 0; path < 2; path++) {
        ferry_engine *engine = engine_with(both_paths[path]);
        char *source = random_gpu_bytes(0, SIZE, 1);
        const ferry_tensor tensors[] = {
            {{"a", 1}, "U8", 0, NULL, "h", NULL},
            {{"b", 1}, "U8", 1, (int64_t[]){SIZE}, source, ON_GPU(NULL)}};
        ferry_checkpoint *checkpoint;
        ferry_tensor_info info = {.struct_size = sizeof info};
        assert_ok(ferry_checkpoint_write(engine, "file", tensors, 2, NULL));
        assert_ok(ferry_checkpoint_open(engine, "file", 0, &checkpoint));
        assert_ok(ferry_checkpoint_verify(checkpoint));
        assert_ok(ferry_checkpoint_get_tensor(checkpoint, 1, &info));
        assert_int_equal(info.checksum, ferry_crc32(0, fake_gpu_peek(source), SIZE));
        ferry_checkpoint_free(checkpoint);
        ferry_engine_free(engine);
        fake_gpu_free(source);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(the_test_of_order_fails_without_the_waits),
        GPU_TEST(cufile_is_opened_only_when_asked_for),
        GPU_TEST(each_byte_counts_under_the_path_that_it_took),
        GPU_TEST(transfers_follow_the_callers_stream),
        GPU_TEST(blocked_cufile_calls_fill_the_queue_and_hold_up_nothing_else),
        GPU_TEST(a_larger_alignment_than_was_known_is_survived),
        GPU_TEST(a_busy_stream_holds_up_only_its_own_requests),
        GPU_TEST(cancelling_calls_the_driver_outside_the_engines_lock),
        GPU_TEST(later_work_on_the_stream_is_not_waited_for),
        GPU_TEST(a_cancelled_request_leaves_no_copy_behind),
        GPU_TEST(a_store_stripes_gpu_memory_on_either_path),
        GPU_TEST(checksums_are_kept_on_either_path),
        GPU_TEST(strided_memory_moves_as_it_does_on_the_host),
        GPU_TEST(a_checkpoint_is_written_from_the_gpu_and_the_host),
        GPU_TEST(a_permuted_tensor_takes_a_few_copies),
        GPU_TEST(programs_without_a_toolkit_can_make_and_fill_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
