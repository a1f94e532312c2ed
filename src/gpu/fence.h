/*
 * Points in GPU streams to wait for. They are polled, because a stream's callbacks never run
 * once its context has failed, and a blocking wait would stop the worker feeding the drive.
 */
#ifndef FERRY_GPU_FENCE_H
#define FERRY_GPU_FENCE_H

#include "gpu/cuda.h"

/* A list; NULL is the empty one. */
typedef struct ferry_fence ferry_fence;

/* Mark the work that a stream holds now, unless the list has a mark on it already. */
int ferry_fences_add(ferry_fence **fences, int gpu, CUstream stream);

/* Drops those that have passed. Returns 1 if none is left, 0 if some are, or an error. */
int ferry_fences_poll(ferry_fence **fences);

void ferry_fences_drop(ferry_fence **fences);

#endif
