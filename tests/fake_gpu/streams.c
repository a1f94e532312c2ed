/* The driver's calls on streams and events, and its copies. */
#include "queue.h"

#define LONGEST_PITCH ((size_t)INT32_MAX) /* CU_DEVICE_ATTRIBUTE_MAX_PITCH of every GPU so far. */

static CUevent events;

static CUresult resolve_stream(const char *call, CUstream *stream)
{
    TRY(check_context(call));
    *stream = find_stream(*stream, fake_current_device());
    if (!*stream)
        return fake_misuse(NV_CUDA_ERROR_INVALID_HANDLE, call, "not a living stream");
    if ((*stream)->device != fake_current_device())
        return fake_misuse(NV_CUDA_ERROR_INVALID_HANDLE, call, "a stream of another context");
    return CUDA_SUCCESS;
}

static CUresult check_event(const char *call, CUevent event)
{
    TRY(check_driver(call));
    if (!event || event->is_destroyed)
        return fake_misuse(NV_CUDA_ERROR_INVALID_HANDLE, call, "not a living event");
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    LOCKED;
    TRY(check_context(__func__));
    TRY(injected_error(__func__, fake_current_device()));
    *stream = new_stream(fake_current_device(), !(flags & CU_STREAM_NON_BLOCKING));
    machine.streams++;
    return CUDA_SUCCESS;
}

/* Only a default stream takes its context from the thread. */
CUresult cuStreamSynchronize(CUstream stream)
{
    LOCKED;
    TRY(check_driver(__func__));
    if ((uintptr_t)stream <= NV_CU_STREAM_PER_THREAD)
        TRY(resolve_stream(__func__, &stream));
    else if (!find_stream(stream, NO_DEVICE))
        return MISUSE(NV_CUDA_ERROR_INVALID_HANDLE, "not a living stream");
    await_stream(stream);
    return injected_error(__func__, stream->device);
}

/* Captures are not simulated, so the mode changes nothing. */
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    LOCKED;
    static _Thread_local CUstreamCaptureMode current;
    TRY(check_driver(__func__));
    const CUstreamCaptureMode previous = current;
    current = *mode;
    *mode = previous;
    return injected_error(__func__, NO_DEVICE);
}

/* Its work goes on. */
CUresult cuStreamDestroy_v2(CUstream stream)
{
    LOCKED;
    if ((uintptr_t)stream <= NV_CU_STREAM_PER_THREAD)
        return MISUSE(NV_CUDA_ERROR_INVALID_HANDLE, "a default stream");
    TRY(resolve_stream(__func__, &stream));
    stream->is_destroyed = true;
    machine.streams--;
    return injected_error(__func__, stream->device);
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    (void)flags;
    LOCKED;
    TRY(check_context(__func__));
    TRY(injected_error(__func__, fake_current_device()));
    *event = must_allocate(sizeof **event);
    **event = (struct CUevent_st){.next = events, .device = fake_current_device()};
    events = *event;
    machine.events++;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    LOCKED;
    TRY(check_event(__func__, event));
    TRY(resolve_stream(__func__, &stream));
    if (event->device != stream->device)
        return MISUSE(NV_CUDA_ERROR_INVALID_HANDLE, "an event of another context");
    TRY(injected_error(__func__, event->device));
    event->awaited = enqueue(stream, (work){.event = event});
    return CUDA_SUCCESS;
}

/* An event that was never recorded is complete. */
CUresult cuEventQuery(CUevent event)
{
    LOCKED;
    TRY(check_event(__func__, event));
    TRY(injected_error(__func__, event->device));
    return event->awaited && !machine.events_lie ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    LOCKED;
    TRY(check_event(__func__, event));
    event->is_destroyed = true;
    machine.events--;
    return injected_error(__func__, event->device);
}

typedef struct {
    bool to_device;
    char *host, *device;
    size_t host_pitch, device_pitch, width, height;
} copy;

static CUresult start_copy(const char *call, copy rows, CUstream stream)
{
    TRY(resolve_stream(call, &stream));
    if (!rows.width || !rows.height)
        return CUDA_SUCCESS;
    const size_t host_extent = (rows.height - 1) * rows.host_pitch + rows.width;
    const size_t device_extent = (rows.height - 1) * rows.device_pitch + rows.width;
    region *memory = fake_region_at(rows.device);
    region *pinned = fake_region_at(rows.host);
    const char *wrong = NULL;
    if (!memory || memory->is_host || !fake_region_holds(memory, rows.device, device_extent))
        wrong = "the device range is not inside one allocation";
    else if (memory->device != stream->device)
        wrong = "the memory of another GPU";
    else if (!rows.host || (pinned && !pinned->is_host))
        wrong = "the host range is not on the host";
    else if (pinned != fake_region_at(rows.host + host_extent - 1))
        wrong = "the host range is only partly page-locked";
    if (wrong)
        return fake_misuse(NV_CUDA_ERROR_INVALID_VALUE, call, wrong);
    TRY(injected_error(call, stream->device));

    const int64_t size = (int64_t)(rows.width * rows.height);
    machine.copied_bytes += size;
    if (!pinned || (!pinned->is_portable && pinned->device != stream->device))
        machine.pageable_bytes += size;
    char *contents = memory->contents + (rows.device - memory->start);
    enqueue(stream, (work){.to = rows.to_device ? contents : rows.host,
                           .from = rows.to_device ? rows.host : contents,
                           .to_pitch = rows.to_device ? rows.device_pitch : rows.host_pitch,
                           .from_pitch = rows.to_device ? rows.host_pitch : rows.device_pitch,
                           .width = rows.width,
                           .height = rows.height,
                           .used = {memory, pinned},
                           .is_transfer = true,
                           .fails = fake_should_fail("copy")});
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    LOCKED;
    return start_copy(__func__, (copy){true, (char *)from, (char *)to, 0, 0, size, 1}, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    LOCKED;
    return start_copy(__func__, (copy){false, to, (char *)from, 0, 0, size, 1}, stream);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *it, CUstream stream)
{
    LOCKED;
    if (it->srcPitch < it->srcXInBytes + it->WidthInBytes || it->srcPitch > LONGEST_PITCH ||
        it->dstPitch < it->dstXInBytes + it->WidthInBytes || it->dstPitch > LONGEST_PITCH)
        return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "a pitch is shorter than a row, or too long");
    const size_t from = it->srcY * it->srcPitch + it->srcXInBytes;
    const size_t to = it->dstY * it->dstPitch + it->dstXInBytes;
    copy rows = {.width = it->WidthInBytes, .height = it->Height};
    if (it->srcMemoryType == CU_MEMORYTYPE_HOST && it->dstMemoryType == CU_MEMORYTYPE_DEVICE) {
        rows.to_device = true;
        rows.host = (char *)it->srcHost + from;
        rows.device = (char *)it->dstDevice + to;
    } else if (it->srcMemoryType == CU_MEMORYTYPE_DEVICE &&
               it->dstMemoryType == CU_MEMORYTYPE_HOST) {
        rows.host = (char *)it->dstHost + to;
        rows.device = (char *)it->srcDevice + from;
    } else {
        return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "memory types that are not simulated");
    }
    rows.host_pitch = rows.to_device ? it->srcPitch : it->dstPitch;
    rows.device_pitch = rows.to_device ? it->dstPitch : it->srcPitch;
    return start_copy(__func__, rows, stream);
}
