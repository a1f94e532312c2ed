/* The simulated driver itself: it is only worth having if it is strict. */
#include <fcntl.h>
#include <unistd.h>

#include "more_abi.h"
#include "support/gpu.h"

#define assert_misuse(call, words)                                                                 \
    do {                                                                                           \
        assert_true((call) != 0);                                                                  \
        assert_non_null(strstr(fake_gpu_take_misuse(), words));                                    \
    } while (0)

static void enter(int ordinal)
{
    CUdevice gpu;
    CUcontext context;
    assert_int_equal(cuInit(0), 0);
    assert_int_equal(cuDeviceGet(&gpu, ordinal), 0);
    assert_int_equal(cuDevicePrimaryCtxRetain(&context, gpu), 0);
    assert_int_equal(cuCtxPushCurrent_v2(context), 0);
}

static void nothing_works_before_cuinit_or_without_a_context(void **state)
{
    (void)state;
    CUstream stream;
    assert_misuse(cuFileDriverOpen().err, "cuInit");
    assert_misuse(cuStreamCreate(&stream, 0), "before cuInit");
    assert_int_equal(cuInit(0), 0);
    assert_misuse(cuStreamCreate(&stream, 0), "no current context");
}

static void the_cpu_cannot_touch_device_memory(void **state)
{
    (void)state;
    char *memory = fake_gpu_alloc(0, 1, false);
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], memory, 1), -1);
    assert_int_equal(errno, EFAULT);
    close(ends[0]);
    close(ends[1]);
    fake_gpu_free(memory);
}

static void copies_run_late_and_in_stream_order(void **state)
{
    (void)state;
    char *memory = fake_gpu_alloc(0, 1, false), back = 0;
    const CUdeviceptr address = (uintptr_t)memory;
    CUstream blocking;
    CUevent event;
    enter(0);
    assert_int_equal(cuStreamCreate(&blocking, 0) | cuEventCreate(&event, 0), 0);
    fake_gpu_stall(0, NULL);
    assert_int_equal(cuMemcpyHtoDAsync_v2(address, "a", 1, blocking), 0);
    assert_int_equal(cuMemcpyHtoDAsync_v2(address, "b", 1, blocking), 0);
    assert_int_equal(cuMemcpyDtoHAsync_v2(&back, address, 1, blocking), 0);
    assert_int_equal(cuEventRecord(event, blocking), 0);
    usleep(5000);
    assert_int_equal(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    assert_misuse(cuMemFree_v2(address), "still uses");
    assert_string_equal(fake_gpu_leftovers(),
                        "streams=1 events=1 pushed_contexts=1 queued_copies=3 ");
    fake_gpu_resume();
    assert_int_equal(cuStreamSynchronize(blocking) | cuEventQuery(event), 0);
    assert_int_equal(back, 'b');

    assert_misuse(cuMemcpyHtoDAsync_v2(address, "ab", 2, blocking), "inside one allocation");
    assert_int_equal(cuStreamDestroy_v2(blocking) | cuEventDestroy_v2(event), 0);
    assert_misuse(cuStreamDestroy_v2(blocking), "not a living stream");
    assert_misuse(cuEventDestroy_v2(event), "not a living event");
    cuCtxPopCurrent_v2(NULL);
    fake_gpu_free(memory);
}

static void registrations_are_checked(void **state)
{
    (void)state;
    char host[8] = "", *memory = fake_gpu_alloc(1, 4 * 4096, false);
    CUfileHandle_t file;
    CUfileDescr_t description = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD};
    description.handle.fd = open("file", O_RDWR | O_CREAT | O_DIRECT, 0600);
    CUfileDescr_t unnamed = description;
    unnamed.handle.fd = open(".", O_RDWR | O_TMPFILE | O_DIRECT, 0600);
    assert_int_equal(cuFileHandleRegister(&file, &unnamed).err, NV_CU_FILE_INVALID_FILE_OPEN_FLAG);
    close(unnamed.handle.fd);
    assert_int_equal(cuFileHandleRegister(&file, &description).err, 0);
    assert_misuse(cuFileHandleRegister(&file, &description).err, "twice");
    assert_misuse(cuFileBufRegister(memory, 8192, 0).err, "context");
    enter(1);
    assert_int_equal(cuFileBufRegister(memory, 8192, 0).err, 0);
    assert_misuse(cuFileBufRegister(memory + 4096, 8192, 0).err, "overlaps");
    assert_int_equal(cuFileWrite(file, memory, 4096, 0, 4096), 4096);
    assert_misuse(cuFileWrite(file, memory + 4096, 4096, 0, 0) < 0, "not the registered base");
    assert_misuse(cuFileWrite(file, memory, 8192, 0, 4096) < 0, "outside its registration");
    fake_gpu_reallocate(memory);
    assert_misuse(cuFileRead(file, memory, 4096, 0, 0), "has been freed");
    assert_int_equal(cuFileBufDeregister(memory).err, 0);
    assert_misuse(cuFileBufDeregister(memory).err, "released twice");
    cuFileHandleDeregister(file);
    assert_misuse(cuFileRead(file, memory, 4096, 0, 0) < 0, "not an open, registered file");

    assert_int_equal(cuMemHostRegister_v2(host, 8, 0), 0);
    assert_misuse(cuMemHostRegister_v2(host + 7, 1, 0), "overlaps");
    assert_int_equal(cuMemHostUnregister(host), 0);
    assert_misuse(cuMemHostUnregister(host), "released twice");
    cuCtxPopCurrent_v2(NULL);
    close(description.handle.fd);
    fake_gpu_free(memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(nothing_works_before_cuinit_or_without_a_context),
        GPU_TEST(the_cpu_cannot_touch_device_memory),
        GPU_TEST(copies_run_late_and_in_stream_order),
        GPU_TEST(registrations_are_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
