/*
 * GPUDirect Storage, through cuFile. Opening cuFile puts a context on every visible GPU and writes
 * a log, whether GPUDirect works or not. So it is opened only when the user asks for GPUDirect.
 */
#ifndef FERRY_GPU_GDS_H
#define FERRY_GPU_GDS_H

#include "backend/backend.h"
#include "gpu/cufile_abi.h"

/* Opens cuFile, once. Returns 0 if GPUDirect is truly active, and otherwise records why not. */
int ferry_gds_load(void);

/* Whether that has been tried, so that calling it costs nothing. */
bool ferry_gds_was_asked_for(void);

/* What cuFile knows of an open file. Starts zeroed. Thread-safe until it is closed. */
typedef struct ferry_gds_file {
    CUfileHandle_t handle;
    bool is_registered;
    int fd; /* cuFile's own, while it is registered. */
    struct ferry_error *refusal;
} ferry_gds_file;

/* Registers the file the first time. Returns 0 if its bytes will go direct, or records why not. */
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
