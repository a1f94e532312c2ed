#include "gpu/copier.h"

#include <stdlib.h>

#include "base/error.h"

/* Within the GPU's context. */
static int prepare(ferry_copier *copier, int gpu)
{
    if (!copier->has_tried_pinning) {
        /* If the driver won't pin it, copies from pageable memory are slower but as right. */
        copier->has_tried_pinning = true;
        copier->pinned_through = gpu;
        copier->is_pinned =
            ferry_cuda.cuMemHostRegister_v2(copier->staging, copier->staging_size,
                                            CU_MEMHOSTREGISTER_PORTABLE) == CUDA_SUCCESS;
    }
    if (copier->streams[gpu])
        return 0;
    CUstream stream = NULL;
    int rc = ferry_cuda_check(ferry_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING),
                              "create a GPU stream");
    if (rc == 0)
        copier->streams[gpu] = stream;
    return rc;
}

static CUresult copy_pitched(bool to_gpu, const ferry_rows *rows, CUstream stream)
{
    CUDA_MEMCPY2D copy = {.WidthInBytes = rows->run, .Height = (size_t)rows->count};
    if (to_gpu) {
        copy.srcMemoryType = CU_MEMORYTYPE_HOST;
        copy.srcHost = rows->packed;
        copy.srcPitch = (size_t)rows->packed_stride;
        copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.dstDevice = (uintptr_t)rows->data;
        copy.dstPitch = (size_t)rows->stride;
    } else {
        copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = (uintptr_t)rows->data;
        copy.srcPitch = (size_t)rows->stride;
        copy.dstMemoryType = CU_MEMORYTYPE_HOST;
        copy.dstHost = rows->packed;
        copy.dstPitch = (size_t)rows->packed_stride;
    }
    return ferry_cuda.cuMemcpy2DAsync_v2(&copy, stream);
}

static CUresult copy_rows(bool to_gpu, const ferry_rows *rows, CUstream stream)
{
    if (rows->count > 1 && rows->stride <= INT32_MAX && rows->packed_stride <= INT32_MAX)
        return copy_pitched(to_gpu, rows, stream);
    CUresult result = CUDA_SUCCESS;
    for (int64_t i = 0; i < rows->count && result == CUDA_SUCCESS; i++) {
        const CUdeviceptr device = (uintptr_t)(rows->data + i * rows->stride);
        char *host = rows->packed + i * rows->packed_stride;
        result = to_gpu ? ferry_cuda.cuMemcpyHtoDAsync_v2(device, host, rows->run, stream)
                        : ferry_cuda.cuMemcpyDtoHAsync_v2(host, device, rows->run, stream);
    }
    return result;
}

int ferry_copier_start(ferry_copier *copier, int gpu, bool to_gpu, const ferry_rows *rows)
{
    int rc = ferry_cuda_enter(gpu);
    if (rc < 0)
        return rc;
    rc = prepare(copier, gpu);
    if (rc == 0) {
        copier->unmarked |= (uint64_t)1 << gpu;
        rc = ferry_cuda_check(copy_rows(to_gpu, rows, copier->streams[gpu]),
                              to_gpu ? "copy to the GPU" : "copy from the GPU");
    }
    ferry_cuda_leave();
    return rc;
}

int ferry_copier_mark(ferry_copier *copier, ferry_fence **fences)
{
    for (; copier->unmarked; copier->unmarked &= copier->unmarked - 1) {
        const int gpu = __builtin_ctzll(copier->unmarked);
        int rc = ferry_fences_add(fences, gpu, copier->streams[gpu]);
        if (rc < 0)
            return rc;
    }
    return 0;
}

int ferry_copier_settle(ferry_copier *copier, int status)
{
    ferry_error *first = status < 0 ? ferry_error_save() : NULL;
    int rc = 0;
    for (int gpu = 0; gpu < FERRY_MAX_GPUS; gpu++) {
        if (!copier->streams[gpu])
            continue;
        /* A stream knows its own context, so this is worth trying even outside it. */
        const bool has_entered = ferry_cuda_enter(gpu) == 0;
        const CUresult result = ferry_cuda.cuStreamSynchronize(copier->streams[gpu]);
        if (has_entered)
            ferry_cuda_leave();
        if (result != CUDA_SUCCESS)
            rc = ferry_cuda_check(result, "finish a GPU copy");
    }
    copier->unmarked = 0;
    if (status < 0)
        rc = ferry_error_restore(first, status);
    free(first);
    return rc;
}

/* There is no later chance, and nobody to tell. A context that refuses twice is lost anyway. */
static bool enters_to_release(int gpu)
{
    for (int tries = 0; tries < 2; tries++)
        if (ferry_cuda_enter(gpu) == 0)
            return true;
    return false;
}

void ferry_copier_destroy(ferry_copier *copier)
{
    if (!copier->has_tried_pinning || !ferry_cuda_is_usable())
        return;
    for (int gpu = 0; gpu < FERRY_MAX_GPUS; gpu++)
        if (copier->streams[gpu] && enters_to_release(gpu)) {
            ferry_cuda.cuStreamDestroy_v2(copier->streams[gpu]);
            ferry_cuda_leave();
        }
    if (copier->is_pinned && enters_to_release(copier->pinned_through)) {
        ferry_cuda.cuMemHostUnregister(copier->staging);
        ferry_cuda_leave();
    }
}
