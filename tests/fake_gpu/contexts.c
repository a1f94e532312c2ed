/* Starting the driver, and each thread's stack of contexts. */
#include "machine.h"

enum { DEEPEST_STACK = 16 };

static struct CUctx_st {
    bool is_retained;
} primaries[MOST_DEVICES];

static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local unsigned depth;

int fake_current_device(void)
{
    return depth ? (int)(stack[depth - 1] - primaries) : NO_DEVICE;
}

CUresult check_driver(const char *call)
{
    if (machine.is_forked)
        return fake_misuse(NV_CUDA_ERROR_NOT_INITIALIZED, call, "in a forked child");
    if (!machine.is_initialized)
        return fake_misuse(NV_CUDA_ERROR_NOT_INITIALIZED, call, "before cuInit");
    return CUDA_SUCCESS;
}

CUresult check_context(const char *call)
{
    TRY(check_driver(call));
    return depth ? 0 : fake_misuse(NV_CUDA_ERROR_INVALID_CONTEXT, call, "no current context");
}

CUresult injected_error(const char *call, int device)
{
    if (fake_should_fail(call))
        return (CUresult)NV_CUDA_ERROR_UNKNOWN;
    return device != NO_DEVICE && machine.is_ruined[device] ? NV_CUDA_ERROR_ILLEGAL_ADDRESS : 0;
}

CUresult cuInit(unsigned flags)
{
    LOCKED;
    if (flags)
        return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    TRY(injected_error(__func__, NO_DEVICE));
    if (machine.is_forked)
        return (CUresult)NV_CUDA_ERROR_NOT_INITIALIZED;
    machine.is_initialized = machine.devices > 0;
    return machine.is_initialized ? 0 : NV_CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(prefix, code)                                                                         \
    {                                                                                              \
        prefix##code, #code                                                                        \
    }
    static const struct {
        int code;
        const char *name;
    } names[] = {NAME(, CUDA_SUCCESS),
                 NAME(, CUDA_ERROR_OUT_OF_MEMORY),
                 NAME(, CUDA_ERROR_NOT_READY),
                 NAME(NV_, CUDA_ERROR_INVALID_VALUE),
                 NAME(NV_, CUDA_ERROR_NOT_INITIALIZED),
                 NAME(NV_, CUDA_ERROR_NO_DEVICE),
                 NAME(NV_, CUDA_ERROR_INVALID_DEVICE),
                 NAME(NV_, CUDA_ERROR_INVALID_CONTEXT),
                 NAME(NV_, CUDA_ERROR_INVALID_HANDLE),
                 NAME(NV_, CUDA_ERROR_ILLEGAL_ADDRESS),
                 NAME(NV_, CUDA_ERROR_UNKNOWN)};
    *name = NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].code == (int)error)
            *name = names[i].name;
    return *name ? 0 : NV_CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    LOCKED;
    TRY(check_driver(__func__));
    TRY(injected_error(__func__, NO_DEVICE));
    *count = (int)machine.devices;
    return CUDA_SUCCESS;
}

/* A CUdevice is a handle, which nothing promises to be the ordinal. */
enum { FIRST_HANDLE = 100 };

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    LOCKED;
    TRY(check_driver(__func__));
    TRY(injected_error(__func__, NO_DEVICE));
    if (ordinal < 0 || ordinal >= machine.devices)
        return (CUresult)NV_CUDA_ERROR_INVALID_DEVICE;
    *device = FIRST_HANDLE + ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    LOCKED;
    TRY(check_driver(__func__));
    if (device < FIRST_HANDLE || device >= FIRST_HANDLE + machine.devices)
        return MISUSE(NV_CUDA_ERROR_INVALID_DEVICE, "not a device from cuDeviceGet");
    TRY(injected_error(__func__, NO_DEVICE));
    *context = &primaries[device - FIRST_HANDLE];
    (*context)->is_retained = true;
    machine.contexts_made |= 1 << (device - FIRST_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    LOCKED;
    TRY(check_driver(__func__));
    if ((uintptr_t)context - (uintptr_t)primaries >= sizeof primaries || !context->is_retained)
        return MISUSE(NV_CUDA_ERROR_INVALID_CONTEXT, "not a retained context");
    if (depth == DEEPEST_STACK)
        return MISUSE(NV_CUDA_ERROR_INVALID_CONTEXT, "contexts are pushed and never popped");
    TRY(injected_error(__func__, NO_DEVICE));
    stack[depth++] = context;
    machine.pushed_contexts++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    LOCKED;
    TRY(check_context(__func__));
    depth--;
    machine.pushed_contexts--;
    if (context)
        *context = stack[depth];
    return injected_error(__func__, NO_DEVICE);
}
