/* What a request does differently for GPU memory. */
#ifndef FERRY_ENGINE_GPU_STEPS_H
#define FERRY_ENGINE_GPU_STEPS_H

#include "engine/job.h"

/* On the submitting thread: check a region, and mark the work that it must follow. */
int ferry_gpu_adopt(ferry_request *request, ferry_region *region, void *stream);

/*
 * Before any block: see that work out, and choose each region's path.
 * Returns 1 when done, 0 if the job must try later, or an error.
 */
int ferry_gpu_prepare(ferry_request *request);

/* Start copying a piece between the GPU and packed, in the job's worker's staging. */
int ferry_gpu_copy_piece(ferry_job *job, bool to_gpu, const ferry_span *piece, char *packed);

/* Run the job's io through cuFile. Returns 0 with the io's result set, or an error. */
int ferry_gpu_run_direct(ferry_job *job);

/* Put the job's file and place on the latest error, which came from below files. */
int ferry_gpu_blame(const ferry_job *job, int code);

#endif
