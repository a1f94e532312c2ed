#include "gpu/fence.h"

#include <stdlib.h>

#include "base/error.h"

struct ferry_fence {
    ferry_fence *next;
    int gpu;
    CUstream stream;
    CUevent event;
};

static void drop_first(ferry_fence **fences)
{
    ferry_fence *fence = *fences;
    *fences = fence->next;
    if (ferry_cuda_is_usable()) {
        const bool has_entered = ferry_cuda_enter(fence->gpu) == 0;
        ferry_cuda.cuEventDestroy_v2(fence->event);
        if (has_entered)
            ferry_cuda_leave();
    }
    free(fence);
}

int ferry_fences_add(ferry_fence **fences, int gpu, CUstream stream)
{
    for (const ferry_fence *fence = *fences; fence; fence = fence->next)
        if (fence->gpu == gpu && fence->stream == stream)
            return 0;
    ferry_fence *fence = malloc(sizeof *fence);
    if (!fence)
        return ferry_no_memory();
    *fence = (ferry_fence){.next = *fences, .gpu = gpu, .stream = stream};
    int rc = ferry_cuda_enter(gpu);
    if (rc == 0) {
        rc = ferry_cuda_check(ferry_cuda.cuEventCreate(&fence->event, CU_EVENT_DISABLE_TIMING),
                              "create a GPU event");
        if (rc == 0) {
            rc = ferry_cuda_check(ferry_cuda.cuEventRecord(fence->event, stream),
                                  "mark a GPU stream");
            if (rc < 0)
                ferry_cuda.cuEventDestroy_v2(fence->event);
        }
        ferry_cuda_leave();
    }
    if (rc < 0)
        free(fence);
    else
        *fences = fence;
    return rc;
}

int ferry_fences_poll(ferry_fence **fences)
{
    while (*fences) {
        int rc = ferry_cuda_enter((*fences)->gpu);
        if (rc < 0)
            return rc;
        CUresult result = ferry_cuda.cuEventQuery((*fences)->event);
        ferry_cuda_leave();
        if (result != CUDA_SUCCESS)
            return result == CUDA_ERROR_NOT_READY ? 0 : ferry_cuda_check(result, "finish GPU work");
        drop_first(fences);
    }
    return 1;
}

void ferry_fences_drop(ferry_fence **fences)
{
    while (*fences)
        drop_first(fences);
}
