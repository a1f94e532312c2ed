/* What a request does differently for GPU memory. */
#ifndef FERRY_ENGINE_BLOCK_GPU_STEPS_H
#define FERRY_ENGINE_BLOCK_GPU_STEPS_H

#include "engine/core/job.h"

/* On the submitting thread: check a region, and mark the work that it must follow. */
int ferry_gpu_add_region(ferry_request *request, ferry_region *region, void *stream);

/* Before any block: leave to GPUDirect only the regions that it can reach. This blocks. */
int ferry_gpu_choose_paths(ferry_request *request);

/*
 * Start copying a piece between the GPU and packed, on the job's worker's streams. A strided
 * piece lies there as memory/boxes.h has it.
 */
int ferry_gpu_copy_piece(ferry_job *job, bool to_gpu, const ferry_span *piece, char *packed);

/* Run the job's io through cuFile. Returns 0 with the io's result set, or an error. */
int ferry_gpu_run_direct(ferry_job *job);

/* Put the job's file and place on the latest error, which came from below files. */
int ferry_gpu_locate_error(const ferry_job *job, int code);

#endif
