/* GPUDirect Storage, through cuFile, loaded on first use. */
#ifndef FERRY_GPU_GDS_H
#define FERRY_GPU_GDS_H

#include "backend/backend.h"
#include "gpu/cufile_abi.h"

/* Returns 0 if it is truly active on this machine, and otherwise records why not. */
int ferry_gds_load(void);

/* What cuFile knows of an open file. Starts zeroed. Thread-safe until it is closed. */
typedef struct ferry_gds_file {
    CUfileHandle_t handle;
    bool is_registered;
    struct ferry_error *refusal;
} ferry_gds_file;

/* Registers fd the first time. Returns 0 if its bytes will go direct, or records why not. */
int ferry_gds_open(ferry_gds_file *file, int fd, const char *path, int gpu);
void ferry_gds_close(ferry_gds_file *file);

/*
 * Do one io now. base is the start of the registration that holds its buffer, or else the
 * buffer. The result goes in the io, except for a failure of cuFile's own, which is returned.
 */
int ferry_gds_run(const ferry_gds_file *file, int gpu, const char *base, ferry_io *io);

/* Returns whether cuFile pinned it. */
bool ferry_gds_pin(int gpu, const void *base, size_t size);
int ferry_gds_unpin(int gpu, const void *base);

#endif
