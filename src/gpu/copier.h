/* One worker's copies between its staging and any GPU, on streams of its own. Not thread-safe. */
#ifndef FERRY_GPU_COPIER_H
#define FERRY_GPU_COPIER_H

#include "gpu/fence.h"

/* Zero it, and name the staging memory. It touches CUDA only once it has a copy to make. */
typedef struct ferry_copier {
    char *staging;
    size_t staging_size;
    bool has_tried_pinning, is_pinned;
    int pinned_through;
    uint64_t unmarked; /* A bit for each GPU with copies since the last mark. */
    CUstream streams[FERRY_MAX_GPUS];
} ferry_copier;

/* count runs of GPU memory, and on the host. With more than one, no stride is less than a run. */
typedef struct ferry_rows {
    char *data, *packed;
    int64_t stride, packed_stride;
    size_t run;
    int64_t count;
} ferry_rows;

int ferry_copier_start(ferry_copier *copier, int gpu, bool to_gpu, const ferry_rows *rows);

/* Add fences after the copies that were started since the last call. */
int ferry_copier_mark(ferry_copier *copier, ferry_fence **fences);

/* Block until no copy can touch memory any more. Returns status, unless that was 0. */
int ferry_copier_settle(ferry_copier *copier, int status);

void ferry_copier_destroy(ferry_copier *copier);

#endif
