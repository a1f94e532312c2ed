/*
 * The controls of a simulated libcuda.so.1 and libcufile.so.0.
 *
 * Device memory faults when the CPU touches it. Copies run late, on a thread of their own, in
 * stream order. A call that breaks NVIDIA's rules fails, and is remembered as a misuse.
 */
#ifndef FAKE_GPU_H
#define FAKE_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What the machine has of GPUDirect. */
enum {
    FAKE_GDS_ACTIVE,
    FAKE_GDS_ABSENT,         /* No nvidia-fs, so cuFileDriverOpen fails. */
    FAKE_GDS_COMPAT,         /* No nvidia-fs, and cuFile hides it by copying through the host. */
    FAKE_GDS_FORCED_COMPAT,  /* All is there, and cuFile is told not to use it. */
    FAKE_GDS_NO_FILE_SYSTEM, /* The driver opens, but files can't be registered. */
    FAKE_GDS_COMPAT_ALLOWED, /* nvidia-fs serves only NFS, and the host copies the rest. */
    FAKE_GDS_P2PDMA /* No nvidia-fs, but the kernel itself lets NVMe drives reach the GPU. */
};

/* SETTING(name, default). The variable FAKE_GPU sets them too: "devices=1,gds=2". */
#define FAKE_GPU_SETTINGS(SETTING)                                                                 \
    SETTING(devices, 2)                                                                            \
    SETTING(gds, FAKE_GDS_ACTIVE)                                                                  \
    SETTING(latency_us, 200)     /* A copy starts between one and two times this late. */          \
    SETTING(bytes_per_s, 0)      /* Of each GPU's link; 0 for no limit. */                         \
    SETTING(memory, 4LL << 30)   /* The largest allocation. */                                     \
    SETTING(pin_room, INT64_MAX) /* The largest range that cuFile can register. */                 \
    SETTING(gds_most, INT64_MAX) /* cuFile transfers are cut short at this many bytes. */          \
    SETTING(gds_delay_us, 0)     /* And take this much longer. */                                  \
    SETTING(gds_hangs, 0)        /* Or never end, until this is 0 again. */                        \
    SETTING(gds_alignment, 1)    /* cuFile transfers that are not whole such units get EINVAL. */  \
    SETTING(events_lie, 0)       /* Every event claims to be complete, as if nobody waited. */     \
    SETTING(corrupts, 0)         /* Every transfer flips its first bit. */                         \
    SETTING(audit, 0)            /* At exit, print to stderr what has not been released. */

/* These must come back to zero. */
#define FAKE_GPU_HOLDINGS(COUNT)                                                                   \
    COUNT(allocations)                                                                             \
    COUNT(streams)                                                                                 \
    COUNT(events)                                                                                  \
    COUNT(pushed_contexts)                                                                         \
    COUNT(pinned_bytes)                                                                            \
    COUNT(queued_copies)                                                                           \
    COUNT(registered_files)                                                                        \
    COUNT(registered_buffers)

#define FAKE_GPU_TOTALS(COUNT)                                                                     \
    COUNT(copied_bytes)                                                                            \
    COUNT(pageable_bytes) /* Those of them whose host memory was not page-locked. */               \
    COUNT(cufile_bytes)                                                                            \
    COUNT(bounced_bytes)   /* Those of them whose device memory was not registered. */             \
    COUNT(unaligned_bytes) /* Those that were not whole 4 KiB blocks of the file. */               \
    COUNT(cufile_running)                                                                          \
    COUNT(peak_cufile_running)                                                                     \
    COUNT(peak_queued_copies)                                                                      \
    COUNT(contexts_made) /* A bit for each GPU whose context has been retained. */                 \
    COUNT(devices_used)  /* A bit for each GPU that has allocated memory. */

#pragma GCC visibility push(default)

void fake_gpu_set(const char *setting, int64_t value);

/* Back to the default settings, with no failure planned and the totals at zero. */
void fake_gpu_reset(void);

/* A holding, a total, or how often the function with this name was called. */
int64_t fake_gpu_count(const char *name);

/* The holdings that are not zero, as "streams=1 events=2 ". */
const char *fake_gpu_leftovers(void);

/* The first misuse since the last call, or "". One that nobody collects is printed at exit. */
const char *fake_gpu_take_misuse(void);

/*
 * Fail the named call (NULL for any) once, after letting skipped of them through. A call that
 * releases something still does. The name "copy" fails a copy after it was accepted, which
 * ruins its context, as on a real GPU.
 */
void fake_gpu_fail(const char *name, unsigned skipped);

/* Stop, repair the contexts, and return the name of the call that failed, or NULL. */
const char *fake_gpu_stop_failing(void);

/* What the application would do. None of it needs a context, fails, or counts as a holding. */

void *fake_gpu_alloc(int device, size_t size, bool is_managed);
void fake_gpu_free(void *data);
/* Free an allocation, and get another of the same size at the same address. */
void fake_gpu_reallocate(void *data);
/* Where the CPU can see what a device address holds right now. */
void *fake_gpu_peek(const void *data);

/* A stream that ignores the default one, as torch's do. */
void *fake_gpu_stream(int device);
/* Queue a kernel that copies within one GPU. NULL is the legacy default stream. */
void fake_gpu_launch_copy(void *stream, void *to, const void *from, size_t size);
/* Queue a kernel that runs until fake_gpu_resume(). */
void fake_gpu_stall(int device, void *stream);
void fake_gpu_resume(void);
/* Wait for the work of one stream. */
void fake_gpu_synchronize(int device, void *stream);

#pragma GCC visibility pop

#endif
