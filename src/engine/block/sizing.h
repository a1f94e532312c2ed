/* A request's first step: a read checks that the file is long enough, and a write makes it so. */
#ifndef FERRY_ENGINE_BLOCK_SIZING_H
#define FERRY_ENGINE_BLOCK_SIZING_H

#include "engine/core/job.h"

/* Returns 1 when done, 0 if the job must try later, or an error. */
int ferry_sizing_run(ferry_job *job);

/* Returns 0 if the file reaches end, and otherwise the request's end-of-file error. */
int ferry_sizing_require(const ferry_request *request, uint64_t end);

#endif
