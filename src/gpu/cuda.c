#include "gpu/cuda.h"

#include <inttypes.h>
#include <pthread.h>
#include <unistd.h>

#include "base/error.h"
#include "gpu/library.h"

struct ferry_cuda_calls ferry_cuda;

static _Atomic pid_t loaded_by;
static ferry_error *load_error;
static pthread_mutex_t retaining = PTHREAD_MUTEX_INITIALIZER;
/* Kept for good: the driver may be gone by the time that we could release them. */
static _Atomic(CUcontext) contexts[FERRY_MAX_GPUS];

static const char *name_of(CUresult result)
{
    const char *name = NULL;
    return ferry_cuda.cuGetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "CUDA error";
}

static void load(void)
{
#define SYMBOL(name, parameters) {#name, &ferry_cuda.name, false},
    static const ferry_symbol symbols[] = {FERRY_CUDA_CALLS(SYMBOL)};
    int rc = ferry_library_load("CUDA", "libcuda.so.1", symbols, sizeof symbols / sizeof *symbols);
    CUresult result = rc == 0 ? ferry_cuda.cuInit(0) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        rc = ferry_system_error(-ENODEV, NULL, "CUDA is missing a usable GPU: cuInit gave %s (%d)",
                                name_of(result), (int)result);
    if (rc < 0)
        load_error = ferry_error_save();
    else
        loaded_by = getpid();
}

int ferry_cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!loaded_by)
        return ferry_error_restore(load_error, -ENODEV);
    return ferry_cuda_is_usable()
               ? 0
               : ferry_system_error(-ENODEV, NULL,
                                    "CUDA does not work in a child forked after its use");
}

bool ferry_cuda_is_usable(void)
{
    return loaded_by && loaded_by == getpid();
}

int ferry_cuda_check(CUresult result, const char *what)
{
    if (result == CUDA_SUCCESS)
        return 0;
    return ferry_system_error(result == CUDA_ERROR_OUT_OF_MEMORY ? -ENOMEM : -EIO, NULL,
                              "cannot %s: %s (%d)", what, name_of(result), (int)result);
}

static int retain(int gpu)
{
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&retaining);
    if (!contexts[gpu]) {
        CUdevice device = 0;
        CUcontext context = NULL;
        result = ferry_cuda.cuDeviceGet(&device, gpu);
        if (result == CUDA_SUCCESS)
            result = ferry_cuda.cuDevicePrimaryCtxRetain(&context, device);
        if (result == CUDA_SUCCESS)
            contexts[gpu] = context;
    }
    pthread_mutex_unlock(&retaining);
    return ferry_cuda_check(result, "get the GPU's context");
}

int ferry_cuda_enter(int gpu)
{
    if (gpu < 0 || gpu >= FERRY_MAX_GPUS)
        return ferry_argument_error(-EINVAL, NULL, "a GPU's index must be below %d, not %d",
                                    FERRY_MAX_GPUS, gpu);
    int rc = contexts[gpu] ? 0 : retain(gpu);
    if (rc < 0)
        return rc;
    return ferry_cuda_check(ferry_cuda.cuCtxPushCurrent_v2(contexts[gpu]),
                            "enter the GPU's context");
}

void ferry_cuda_leave(void)
{
    CUcontext ours;
    ferry_cuda.cuCtxPopCurrent_v2(&ours);
}

void ferry_cuda_ignore_captures(void)
{
    static _Thread_local bool is_relaxed;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (!is_relaxed)
        is_relaxed = ferry_cuda.cuThreadExchangeStreamCaptureMode(&mode) == CUDA_SUCCESS;
}

int ferry_cuda_identify(const void *data, uint64_t size, ferry_allocation *allocation)
{
    int rc = ferry_cuda_load();
    if (rc < 0)
        return rc;
    unsigned type = 0, is_managed = 0;
    int gpu = -1;
    unsigned long long id = 0;
    CUdeviceptr start = 0;
    size_t length = 0;
    CUpointer_attribute questions[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&type, &is_managed, &gpu, &id, &start, &length};
    rc = ferry_cuda_check(ferry_cuda.cuPointerGetAttributes(sizeof questions / sizeof *questions,
                                                            questions, answers, (uintptr_t)data),
                          "look up an address");
    if (rc < 0 || type != CU_MEMORYTYPE_DEVICE)
        return rc;
    if (size > length - ((uintptr_t)data - start))
        return ferry_argument_error(
            -EINVAL, NULL, "%" PRIu64 " bytes at %p run past the end of their GPU allocation", size,
            data);
    *allocation = (ferry_allocation){.gpu = gpu, .is_managed = is_managed, .id = id};
    return 1;
}

int ferry_cuda_locate(const void *data, uint64_t size, ferry_allocation *allocation)
{
    int rc = ferry_cuda_identify(data, size, allocation);
    if (rc == 0)
        return ferry_argument_error(-EINVAL, NULL, "%p is not GPU memory, or has been freed", data);
    return rc < 0 ? rc : 0;
}
