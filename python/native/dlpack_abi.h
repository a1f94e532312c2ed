/* The part of DLPack 1's binary interface that we use, under our own names. */
#ifndef NATIVE_DLPACK_ABI_H
#define NATIVE_DLPACK_ABI_H

#include <stdint.h>

#define DLPACK_LEGACY_NAME "dltensor"
#define DLPACK_VERSIONED_NAME "dltensor_versioned"

enum { DLPACK_MAJOR_VERSION = 1 };
enum {
    DLPACK_CPU = 1,
    DLPACK_CUDA = 2,
    DLPACK_CUDA_HOST = 3,
    DLPACK_ROCM_HOST = 11,
    DLPACK_CUDA_MANAGED = 13
};
enum { DLPACK_UNSIGNED = 1, DLPACK_OPAQUE_HANDLE = 3 };
enum { DLPACK_READ_ONLY = 1, DLPACK_IS_COPIED = 2, DLPACK_SUBBYTE_PADDED = 4 };

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t dimensions;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides; /* In items; NULL for row-major. */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_legacy {
    dlpack_tensor tensor;
    void *context;
    void (*deleter)(struct dlpack_legacy *self);
} dlpack_legacy;

typedef struct dlpack_versioned {
    uint32_t major_version;
    uint32_t minor_version;
    void *context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

#endif
