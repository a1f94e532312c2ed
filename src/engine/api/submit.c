#include "engine/api/submit.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "config/options.h"
#include "engine/api/cached_read.h"
#include "engine/api/engine.h"
#include "engine/block/gpu_steps.h"
#include "engine/core/file.h"
#include "engine/core/request.h"
#include "engine/queue/schedule.h"

#define LARGEST_BRIEF (512 * FERRY_KIB)

static const char *name_of_device(int64_t type)
{
    static const char *const names[] = {
        [4] = "OpenCL", [7] = "Vulkan", [8] = "Metal", [10] = "ROCm", [14] = "oneAPI (XPU)"};
    const bool is_listed = type >= 0 && type < (int64_t)(sizeof names / sizeof *names);
    return is_listed && names[type] ? names[type] : "such";
}

static int apply_layout(ferry_request *request, ferry_region *region, const ferry_layout *given)
{
    const size_t size = region->end - region->begin;
    ferry_layout layout;
    int rc = ferry_sized_import(&layout, sizeof layout, given, "ferry_layout");
    if (rc == 0)
        rc = ferry_strided_create(&layout, size, !ferry_request_writes(request), &region->strided);
    if (rc < 0)
        return rc;
    if (layout.device_type == FERRY_DEVICE_CUDA)
        return size ? ferry_gpu_add_region(request, region, layout.stream) : 0;
    if (layout.device_type && layout.device_type != FERRY_DEVICE_HOST)
        return ferry_argument_error(-ENOTSUP, request->file->path,
                                    "device type %" PRId64
                                    ": %s memory must be copied to the host first",
                                    layout.device_type, name_of_device(layout.device_type));
    if (region->strided)
        region->kind = FERRY_MEMORY_STRIDED;
    return 0;
}

static int add_segment(ferry_request *request, const ferry_segment *segment)
{
    const char *path = request->file->path;
    if (segment->offset > FERRY_MAX_OFFSET || segment->size > FERRY_MAX_OFFSET - segment->offset)
        return ferry_argument_error(-EINVAL, path, "%zu bytes at offset %" PRIu64 " end past 2^62",
                                    segment->size, segment->offset);
    if (segment->size && (!segment->data || (uintptr_t)segment->data > UINTPTR_MAX - segment->size))
        return ferry_argument_error(-EINVAL, path, "there can't be %zu bytes at address %p",
                                    segment->size, segment->data);

    ferry_region *region = &request->regions[request->region_count++];
    *region = (ferry_region){.data = segment->data,
                             .begin = segment->offset,
                             .end = segment->offset + segment->size,
                             .kind = FERRY_MEMORY_HOST};
    if (request->checksums) {
        region->checksum = &request->checksums[request->region_count - 1];
        *region->checksum = 0;
    }
    if (segment->size)
        request->spans[request->span_count++] = (ferry_span){region->begin, region->end, region};
    return segment->layout ? apply_layout(request, region, segment->layout) : 0;
}

static int arrange_spans(ferry_request *request)
{
    request->spans_are_apart = ferry_spans_sort(request->spans, request->span_count);
    if (!request->spans_are_apart && ferry_request_writes(request)) {
        if (request->checksums)
            return ferry_argument_error(-EINVAL, request->file->path,
                                        "segments that overlap can't be written with checksums");
        ferry_span *pieces = ferry_spans_last_wins(request->spans, &request->span_count);
        if (!pieces)
            return ferry_no_memory();
        free(request->spans);
        request->spans = pieces;
        request->spans_are_apart = true;
    }
    request->begin = request->span_count ? request->spans[0].begin : 0;
    for (size_t i = 0; i < request->span_count; i++) {
        request->end = ferry_max(request->end, request->spans[i].end);
        request->bytes += request->spans[i].end - request->spans[i].begin;
    }
    return 0;
}

static int apply_options(ferry_request *request, const ferry_transfer_options *given)
{
    ferry_transfer_options options;
    int rc = ferry_sized_import(&options, sizeof options, given, "ferry_transfer_options");
    if (rc < 0)
        return rc;
    if (options.reserved)
        return ferry_argument_error(-EINVAL, NULL, "ferry_transfer_options.reserved must be zero");
    request->validates = options.validate == FERRY_ON;
    request->checksums = options.checksums;
    return ferry_check_switch("validate", options.validate);
}

static int build(ferry_request *request, const ferry_segment *segments, size_t count,
                 const ferry_transfer_options *options, const ferry_slice *slice)
{
    request->spans = count > 1 ? calloc(count, sizeof *request->spans) : &request->only_span;
    int rc = request->spans ? apply_options(request, options) : ferry_no_memory();
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = add_segment(request, &segments[i]);
    if (rc == 0 && slice) {
        request->spans->end = request->spans->begin + slice->size;
        request->regions->begin -= slice->skip;
        request->regions->end -= slice->skip;
    }
    return rc < 0 ? rc : arrange_spans(request);
}

/* With the engine locked. */
static void note_write(ferry_file *file, ferry_request *request)
{
    file->prefers_cache = false;
    /* Units of a private file that nothing has written yet hold nothing to preserve. */
    const uint64_t alignment = file->geometry.alignment;
    if (file->is_private && ferry_align_down(request->begin, alignment) >= file->written_end)
        request->intent = FERRY_WRITING_PADDED;
    file->written_end = ferry_max(file->written_end, request->end);
}

static int enqueue(ferry_file *file, ferry_request *request)
{
    ferry_link finished = FERRY_EMPTY_LIST(finished);
    pthread_mutex_lock(&file->engine->lock);
    int rc = ferry_file_require_open(file);
    if (rc == 0 && ferry_request_writes(request) && !file->is_writable)
        rc = ferry_argument_error(-EBADF, file->path, "the file is open for reading only");
    if (rc == 0) {
        if (ferry_request_writes(request))
            note_write(file, request);
        request->is_brief = request->bytes <= LARGEST_BRIEF && !file->engine->unfinished;
        request->references++;
        ferry_schedule_add(request, &finished);
        ferry_cached_read_try(request, &finished);
    }
    ferry_schedule_unlock(file->engine);
    ferry_requests_notify(&finished);
    return rc;
}

/* slice is NULL, or the bytes of the only segment that take effect. */
static int submit(ferry_file *file, ferry_intent intent, const ferry_segment *segments,
                  size_t count, const ferry_transfer_options *options, const ferry_slice *slice,
                  ferry_request **out)
{
    if (out)
        *out = NULL;
    if (!file || (count && !segments))
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL", file ? "segments" : "file");
    if (count > FERRY_MAX_OFFSET / sizeof(ferry_region))
        return ferry_argument_error(-EINVAL, file->path, "there can't be %zu segments", count);
    int rc = ferry_engine_ensure_running(file->engine);
    if (rc < 0)
        return rc;

    ferry_request *request = ferry_request_allocate(file->engine, intent, count);
    if (!request)
        return ferry_no_memory();
    request->file = file;

    rc = build(request, segments, count, options, slice);
    if (rc == 0)
        rc = enqueue(file, request);
    if (rc < 0)
        ferry_fences_drop(&request->fences);
    if (rc == 0 && out)
        *out = request;
    else
        ferry_request_free(request);
    return rc;
}

int ferry_submit_slice(ferry_file *file, ferry_intent intent, const ferry_segment *whole,
                       ferry_slice slice, ferry_request **request)
{
    const ferry_segment placed = {whole->data, whole->size, slice.offset, whole->layout};
    return submit(file, intent, &placed, 1, NULL, &slice, request);
}

int ferry_read_many(ferry_file *file, const ferry_segment *segments, size_t count,
                    const ferry_transfer_options *options, ferry_request **request)
{
    return submit(file, FERRY_READING, segments, count, options, NULL, request);
}

int ferry_write_many(ferry_file *file, const ferry_segment *segments, size_t count,
                     const ferry_transfer_options *options, ferry_request **request)
{
    return submit(file, FERRY_WRITING, segments, count, options, NULL, request);
}

int ferry_read(ferry_file *file, void *into, size_t size, uint64_t offset, ferry_request **request)
{
    return ferry_read_many(file, &(ferry_segment){into, size, offset, NULL}, 1, NULL, request);
}

int ferry_write(ferry_file *file, const void *source, size_t size, uint64_t offset,
                ferry_request **request)
{
    ferry_segment segment = {(void *)source, size, offset, NULL};
    return ferry_write_many(file, &segment, 1, NULL, request);
}
