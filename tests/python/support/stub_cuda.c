/*
 * A libcuda.so.1 with eight GPUs, lax enough for NVIDIA's own libcufile to start on. Device memory
 * is host memory, and the calls that are not here become stub_succeed when it is linked.
 *
 * Preloaded, it also puts the folder STUB_PROC in the place of the files that cuFile reads.
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { GPUS = 8, COMPUTE_CAPABILITY = 75, DEVICE_MEMORY = 2 };

_Atomic unsigned stub_contexts; /* A bit for each GPU that has one. */
int stub_home;                  /* The GPU that all memory is on. */

static char memory[256 << 20];
static _Atomic size_t allocated;

int stub_succeed(void)
{
    return 0;
}

int cuDriverGetVersion(int *version)
{
    *version = 13000;
    return 0;
}

int cuDeviceGetCount(int *count)
{
    *count = GPUS;
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return 0;
}

int cuDeviceGetName(char *name, int room)
{
    return snprintf(name, (size_t)room, "Stub") < 0;
}

int cuDeviceGetAttribute(int *value, int attribute)
{
    *value = attribute == COMPUTE_CAPABILITY ? 9 : 0;
    return 0;
}

int cuGetExportTable(void **table)
{
    static int (*calls[64])(void);
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        calls[i] = stub_succeed;
    *table = calls;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    stub_contexts |= 1U << device;
    *context = &stub_home;
    return 0;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device)
{
    (void)flags;
    return cuDevicePrimaryCtxRetain(context, device);
}

int cuMemAlloc_v2(void **address, size_t size)
{
    *address = memory + atomic_fetch_add(&allocated, size);
    return 0;
}

/* It answers tensorferry's questions, in the order of ferry_cuda_identify(). */
int cuPointerGetAttributes(unsigned count, const int *questions, void **answers, void *address)
{
    (void)questions;
    if (count != 6 || (uintptr_t)address - (uintptr_t)memory >= sizeof memory)
        return 0;
    *(unsigned *)answers[0] = DEVICE_MEMORY;
    *(int *)answers[2] = stub_home;
    *(void **)answers[4] = address;
    *(size_t *)answers[5] = INT_MAX;
    return 0;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
    return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size)
{
    return cuMemcpyHtoDAsync_v2(to, from, size);
}

static const char *moved(const char *path)
{
    static _Thread_local char elsewhere[PATH_MAX];
    if (strcmp(path, "/proc/modules") != 0 && strcmp(path, "/proc/kallsyms") != 0)
        return path;
    snprintf(elsewhere, sizeof elsewhere, "%s%s", getenv("STUB_PROC"), path + strlen("/proc"));
    return elsewhere;
}

FILE *fopen(const char *path, const char *mode)
{
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(moved(path), mode);
}

FILE *fopen64(const char *path, const char *mode) __attribute__((alias("fopen")));

int access(const char *path, int mode)
{
    int (*real)(const char *, int) = dlsym(RTLD_NEXT, "access");
    return real(moved(path), mode);
}
