/* The CUDA driver, loaded on first use. A GPU is known by its index. */
#ifndef FERRY_GPU_CUDA_H
#define FERRY_GPU_CUDA_H

#include <stdbool.h>
#include <stdint.h>

#include "gpu/cuda_abi.h"

enum { FERRY_MAX_GPUS = 64 };

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration */
#define FERRY_CUDA_POINTER(name, parameters) CUresult(*name) parameters;
/* Usable once ferry_cuda_load() has succeeded. */
extern struct ferry_cuda_calls {
    FERRY_CUDA_CALLS(FERRY_CUDA_POINTER)
} ferry_cuda;

int ferry_cuda_load(void);

/* Whether this process may call the driver: it has loaded it, and is no forked child. */
bool ferry_cuda_is_usable(void);

/* Returns 0 for success, and otherwise records that it could not do what. */
int ferry_cuda_check(CUresult result, const char *what);

/* Make a GPU's primary context current on this thread, until ferry_cuda_leave(). */
int ferry_cuda_enter(int gpu);
void ferry_cuda_leave(void);

/* For our own threads, whose polling would otherwise spoil a graph capture on any other. */
void ferry_cuda_ignore_captures(void);

typedef struct ferry_allocation {
    int gpu;
    bool is_managed;
    uint64_t id; /* Differs for a later allocation at the same address. */
} ferry_allocation;

/* Returns 1 and describes the allocation if data is in GPU memory, 0 if not, or an error. */
int ferry_cuda_identify(const void *data, uint64_t size, ferry_allocation *allocation);

/* As above, but other memory is an error too. */
int ferry_cuda_locate(const void *data, uint64_t size, ferry_allocation *allocation);

#endif
