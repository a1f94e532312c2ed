/* Enough of the driver for a C program with no toolkit to make, fill and check GPU memory. */
#include "base/error.h"
#include "gpu/cuda.h"

int ferry_gpu_count(int *count)
{
    if (!count)
        return ferry_argument_error(-EINVAL, NULL, "count is NULL");
    *count = 0;
    int rc = ferry_cuda_load();
    return rc < 0 ? rc : ferry_cuda_check(ferry_cuda.cuDeviceGetCount(count), "count the GPUs");
}

int ferry_gpu_alloc(int index, size_t size, void **data)
{
    if (!data)
        return ferry_argument_error(-EINVAL, NULL, "data is NULL");
    *data = NULL;
    int count;
    int rc = ferry_gpu_count(&count);
    if (rc == 0 && (index < 0 || index >= count))
        rc = ferry_argument_error(-EINVAL, NULL, "there is no GPU %d: this machine has %d", index,
                                  count);
    if (rc == 0)
        rc = ferry_cuda_enter(index);
    if (rc < 0)
        return rc;
    CUdeviceptr address = 0;
    rc = ferry_cuda_check(ferry_cuda.cuMemAlloc_v2(&address, size ? size : 1),
                          "allocate GPU memory");
    ferry_cuda_leave();
    if (rc == 0)
        *data = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    return rc;
}

void ferry_gpu_free(void *data)
{
    ferry_allocation allocation = {0};
    if (!data || ferry_cuda_locate(data, 0, &allocation) < 0 ||
        ferry_cuda_enter(allocation.gpu) < 0)
        return;
    ferry_cuda.cuMemFree_v2((uintptr_t)data);
    ferry_cuda_leave();
}

int ferry_gpu_copy(void *to, const void *from, size_t size)
{
    if (!size)
        return 0;
    ferry_allocation allocation = {0};
    const int uploads = ferry_cuda_identify(to, size, &allocation);
    const int downloads = uploads < 0 ? uploads : ferry_cuda_identify(from, size, &allocation);
    if (downloads < 0)
        return downloads;
    if (uploads == downloads || !to || !from)
        return ferry_argument_error(-EINVAL, NULL,
                                    "a copy needs GPU memory on one side, host on the other");
    int rc = ferry_cuda_enter(allocation.gpu);
    if (rc < 0)
        return rc;
    CUresult result = uploads ? ferry_cuda.cuMemcpyHtoDAsync_v2((uintptr_t)to, from, size, NULL)
                              : ferry_cuda.cuMemcpyDtoHAsync_v2(to, (uintptr_t)from, size, NULL);
    if (result == CUDA_SUCCESS)
        result = ferry_cuda.cuStreamSynchronize(NULL);
    ferry_cuda_leave();
    return ferry_cuda_check(result, "copy GPU memory");
}
