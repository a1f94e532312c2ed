/* The part of cuFile that we call. It gives way to NVIDIA's cufile.h as cuda_abi.h does. */
#ifndef FERRY_GPU_CUFILE_ABI_H
#define FERRY_GPU_CUFILE_ABI_H

#include <stdbool.h>
#include <sys/types.h>

#include "gpu/cuda_abi.h"

#ifndef CUFILEOP_BASE_ERR
typedef enum { CU_FILE_SUCCESS = 0, CU_FILE_DRIVER_ALREADY_OPEN = 5026 } CUfileOpError;

typedef struct {
    CUfileOpError err;
    CUresult cu_err;
} CUfileError_t;

/* Bit numbers in dstatusflags, and then in dcontrolflags. */
enum {
    CU_FILE_LUSTRE_SUPPORTED = 0,
    CU_FILE_WEKAFS_SUPPORTED = 1,
    CU_FILE_NFS_SUPPORTED = 2,
    CU_FILE_GPFS_SUPPORTED = 3,
    CU_FILE_NVME_SUPPORTED = 4,
    CU_FILE_NVMEOF_SUPPORTED = 5,
    CU_FILE_BEEGFS_SUPPORTED = 9,
    CU_FILE_NVME_P2P_SUPPORTED = 11
};
enum { CU_FILE_ALLOW_COMPAT_MODE = 1 };

typedef struct {
    struct {
        unsigned major_version, minor_version;
        size_t poll_thresh_size, max_direct_io_size;
        unsigned dstatusflags, dcontrolflags;
    } nvfs;
    unsigned fflags, max_device_cache_size, per_buffer_cache_size, max_device_pinned_mem_size;
    unsigned max_batch_io_size, max_batch_io_timeout_msecs;
} CUfileDrvProps_t;

typedef enum { CUFILE_PARAM_FORCE_COMPAT_MODE = 2 } CUFileBoolConfigParameter_t;

enum CUfileFileHandleType { CU_FILE_HANDLE_TYPE_OPAQUE_FD = 1 };

typedef struct {
    enum CUfileFileHandleType type;
    union {
        int fd;
        void *handle;
    } handle;
    const struct CUfileFSOps *fs_ops;
} CUfileDescr_t;

typedef void *CUfileHandle_t;
#endif

/* CALL(the result, the symbol, its parameters). */
#define FERRY_CUFILE_CALLS(CALL)                                                                   \
    CALL(CUfileError_t, cuFileDriverOpen, (void))                                                  \
    CALL(CUfileError_t, cuFileDriverGetProperties, (CUfileDrvProps_t *))                           \
    CALL(CUfileError_t, cuFileHandleRegister, (CUfileHandle_t *, CUfileDescr_t *))                 \
    CALL(void, cuFileHandleDeregister, (CUfileHandle_t))                                           \
    CALL(CUfileError_t, cuFileBufRegister, (const void *, size_t, int))                            \
    CALL(CUfileError_t, cuFileBufDeregister, (const void *))                                       \
    CALL(ssize_t, cuFileRead, (CUfileHandle_t, void *, size_t, off_t, off_t))                      \
    CALL(ssize_t, cuFileWrite, (CUfileHandle_t, const void *, size_t, off_t, off_t))

/* Only in later releases. */
#define FERRY_CUFILE_OPTIONAL_CALLS(CALL)                                                          \
    CALL(CUfileError_t, cuFileGetParameterBool, (CUFileBoolConfigParameter_t, bool *))

#endif
