/* Turning a caller's segments into a request, and handing it to the engine. */
#ifndef FERRY_ENGINE_API_SUBMIT_H
#define FERRY_ENGINE_API_SUBMIT_H

#include "plan/plan.h"
#include "tensorferry.h"

/*
 * As ferry_read_many() and ferry_write_many(). FERRY_WRITING_PADDED is for a caller that owns
 * the rest of every unit that it touches.
 */
int ferry_submit(ferry_file *file, ferry_intent intent, const ferry_segment *segments, size_t count,
                 const ferry_transfer_options *options, ferry_request **request);

#endif
