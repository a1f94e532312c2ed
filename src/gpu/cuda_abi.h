/*
 * The part of the CUDA driver API that we call, so that building needs no toolkit. After
 * NVIDIA's cuda.h it declares only the list of calls, which is how the tests compare the two.
 */
#ifndef FERRY_GPU_CUDA_ABI_H
#define FERRY_GPU_CUDA_ABI_H

#include <stddef.h>

#ifndef CUDA_VERSION
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;

typedef enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_READY = 600
} CUresult;

typedef enum { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2 } CUmemorytype;

typedef enum {
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
} CUpointer_attribute;

typedef enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2 } CUstreamCaptureMode;

enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2, CU_MEMHOSTREGISTER_PORTABLE = 1 };

typedef struct {
    size_t srcXInBytes, srcY;
    CUmemorytype srcMemoryType;
    const void *srcHost;
    CUdeviceptr srcDevice;
    struct CUarray_st *srcArray;
    size_t srcPitch;
    size_t dstXInBytes, dstY;
    CUmemorytype dstMemoryType;
    void *dstHost;
    CUdeviceptr dstDevice;
    struct CUarray_st *dstArray;
    size_t dstPitch;
    size_t WidthInBytes, Height;
} CUDA_MEMCPY2D;
#endif

/* CALL(the symbol, its parameters). Each returns a CUresult. */
#define FERRY_CUDA_CALLS(CALL)                                                                     \
    CALL(cuInit, (unsigned))                                                                       \
    CALL(cuGetErrorName, (CUresult, const char **))                                                \
    CALL(cuDeviceGetCount, (int *))                                                                \
    CALL(cuDeviceGet, (CUdevice *, int))                                                           \
    CALL(cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                                        \
    CALL(cuCtxPushCurrent_v2, (CUcontext))                                                         \
    CALL(cuCtxPopCurrent_v2, (CUcontext *))                                                        \
    CALL(cuPointerGetAttributes, (unsigned, CUpointer_attribute *, void **, CUdeviceptr))          \
    CALL(cuMemAlloc_v2, (CUdeviceptr *, size_t))                                                   \
    CALL(cuMemFree_v2, (CUdeviceptr))                                                              \
    CALL(cuMemHostRegister_v2, (void *, size_t, unsigned))                                         \
    CALL(cuMemHostUnregister, (void *))                                                            \
    CALL(cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))                      \
    CALL(cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))                            \
    CALL(cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *, CUstream))                                    \
    CALL(cuStreamCreate, (CUstream *, unsigned))                                                   \
    CALL(cuStreamSynchronize, (CUstream))                                                          \
    CALL(cuStreamDestroy_v2, (CUstream))                                                           \
    CALL(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *))                               \
    CALL(cuEventCreate, (CUevent *, unsigned))                                                     \
    CALL(cuEventRecord, (CUevent, CUstream))                                                       \
    CALL(cuEventQuery, (CUevent))                                                                  \
    CALL(cuEventDestroy_v2, (CUevent))

#endif
