/* For test_model.c and test_gpu*.c, which are linked to the simulated driver. */
#ifndef TEST_SUPPORT_GPU_H
#define TEST_SUPPORT_GPU_H

#include "fake_gpu.h"
#include "support/support.h"

#define ON_GPU(on_stream, ...)                                                                     \
    (&(ferry_layout){.struct_size = sizeof(ferry_layout),                                          \
                     .device_type = FERRY_DEVICE_CUDA,                                             \
                     .stream = (on_stream),                                                        \
                     __VA_ARGS__})

/* As SCRATCH_TEST, and the test must neither misuse the driver nor keep anything of it. */
#define GPU_TEST(test) cmocka_unit_test_setup_teardown(test, enter_gpu_test, leave_gpu_test)

static inline int enter_gpu_test(void **state)
{
    fake_gpu_reset();
    return enter_scratch(state);
}

static inline int leave_gpu_test(void **state)
{
    const int rc = leave_scratch(state);
    assert_string_equal(fake_gpu_take_misuse(), "");
    assert_string_equal(fake_gpu_leftovers(), "");
    return rc;
}

/* Release with fake_gpu_free(). */
static inline char *random_gpu_bytes(int gpu, size_t size, uint64_t seed)
{
    char *data = fake_gpu_alloc(gpu, size, false);
    fill_random(fake_gpu_peek(data), size, seed);
    return data;
}

static inline bool gpu_holds(const char *data, const void *expected, size_t size)
{
    return memcmp(fake_gpu_peek(data), expected, size) == 0;
}

typedef int start_function(ferry_file *, const ferry_segment *, size_t,
                           const ferry_transfer_options *, ferry_request **);

/* Read or write one segment, and wait. */
static inline int move_now(start_function *start, ferry_file *file, ferry_segment segment,
                           const ferry_transfer_options *options)
{
    ferry_request *request;
    const int rc = start(file, &segment, 1, options, &request);
    return rc < 0 ? rc : finish(request);
}

static inline int read_to_gpu(ferry_file *file, char *into, size_t size, uint64_t offset)
{
    return move_now(ferry_read_many, file, (ferry_segment){into, size, offset, ON_GPU(NULL)}, NULL);
}

static inline int write_from_gpu(ferry_file *file, char *from, size_t size, uint64_t offset)
{
    return move_now(ferry_write_many, file, (ferry_segment){from, size, offset, ON_GPU(NULL)},
                    NULL);
}

#endif
