#include "engine/block/gpu_steps.h"

#include <stdio.h>

#include "base/error.h"
#include "memory/boxes.h"
#include "memory/registry.h"

static void note_reason(ferry_engine *engine)
{
    if (engine->has_gds_reason)
        return;
    pthread_mutex_lock(&engine->lock);
    if (!engine->has_gds_reason)
        (void)snprintf(engine->gds_reason, sizeof engine->gds_reason, "%s",
                       ferry_last_error()->message);
    engine->has_gds_reason = true;
    pthread_mutex_unlock(&engine->lock);
}

static bool offers_gds(ferry_engine *engine)
{
    if (engine->options.gds == FERRY_OFF)
        return false;
    if (!ferry_gds_was_asked_for()) {
        engine->staged_unasked = true;
        return false;
    }
    if (ferry_gds_load() == 0)
        return true;
    note_reason(engine);
    return false;
}

int ferry_gpu_add_region(ferry_request *request, ferry_region *region, void *stream)
{
    int64_t lowest = 0, highest = (int64_t)(region->end - region->begin);
    if (region->strided)
        ferry_strided_extent(region->strided, &lowest, &highest);
    ferry_allocation allocation = {0};
    int rc = ferry_cuda_locate(region->data + lowest, (uint64_t)(highest - lowest), &allocation);
    if (rc < 0)
        return rc;
    /* A checksum needs the bytes on the host, and cuFile takes only plain device memory. */
    const bool must_stage = region->strided || region->checksum || allocation.is_managed ||
                            !offers_gds(request->engine);
    region->kind = must_stage ? FERRY_MEMORY_DEVICE_STAGED : FERRY_MEMORY_DEVICE;
    region->gpu = allocation.gpu;
    region->allocation_id = allocation.id;
    request->uses_gpu = true;
    request->may_use_gds |= !must_stage;
    return ferry_fences_add(&request->fences, allocation.gpu, stream);
}

static int check_direct_path(ferry_file *file, const ferry_region *region)
{
    if (!file->is_direct)
        return ferry_system_error(-EINVAL, file->path, "the file is not open for direct I/O");
    const int rc = ferry_gds_open(&file->gds, file->fd, file->path, region->gpu);
    return rc < 0 ? rc
                  : ferry_registry_check(region->data, region->end - region->begin,
                                         region->allocation_id);
}

int ferry_gpu_choose_paths(ferry_request *request)
{
    request->may_use_gds = false;
    for (size_t i = 0; i < request->region_count; i++) {
        ferry_region *region = &request->regions[i];
        const int obstacle =
            region->kind == FERRY_MEMORY_DEVICE ? check_direct_path(request->file, region) : 0;
        if (obstacle && request->engine->options.gds == FERRY_ON)
            return ferry_system_error(obstacle, NULL, "cannot use GPUDirect: %s",
                                      ferry_last_error()->reason);
        if (obstacle) {
            note_reason(request->engine);
            region->kind = FERRY_MEMORY_DEVICE_STAGED;
        }
        request->may_use_gds |= region->kind == FERRY_MEMORY_DEVICE;
    }
    return 0;
}

typedef struct {
    ferry_copier *copier;
    bool to_gpu;
    int gpu;
} copy_order;

static int copy_rows(void *context, const ferry_rows *rows)
{
    const copy_order *order = context;
    return ferry_copier_start(order->copier, order->gpu, order->to_gpu, rows);
}

int ferry_gpu_copy_piece(ferry_job *job, bool to_gpu, const ferry_span *piece, char *packed)
{
    const ferry_region *region = piece->region;
    copy_order order = {&job->resources->copier, to_gpu, region->gpu};
    const size_t size = piece->end - piece->begin;
    if (region->strided)
        return ferry_boxes_visit(region->strided, region->data, piece->begin - region->begin,
                                 packed, size, copy_rows, &order);
    return copy_rows(&order,
                     &(ferry_rows){ferry_span_address(piece, piece->begin), packed, 0, 0, size, 1});
}

int ferry_gpu_run_direct(ferry_job *job)
{
    const char *base = ferry_registry_hold(job->io.buffer, job->io.length);
    int rc = ferry_gds_run(&job->request->file->gds, job->block.spans->region->gpu, base, &job->io);
    ferry_registry_let_go();
    return rc < 0 ? ferry_gpu_locate_error(job, rc) : 0;
}

int ferry_gpu_locate_error(const ferry_job *job, int code)
{
    const uint64_t offset = job->phase == FERRY_SIZING ? job->request->begin : job->block.begin;
    return FERRY_RECORD(FERRY_ERROR_SYSTEM, code, job->request->file->path, offset, false, "%s",
                        ferry_last_error()->reason);
}
