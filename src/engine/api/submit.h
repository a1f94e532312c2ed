/* Turning a caller's segments into a request, and handing it to the engine. */
#ifndef FERRY_ENGINE_API_SUBMIT_H
#define FERRY_ENGINE_API_SUBMIT_H

#include "plan/plan.h"
#include "tensorferry.h"

/* A segment's row-major bytes [skip, skip + size), and where they lie in the file. Not empty. */
typedef struct ferry_slice {
    uint64_t skip, size, offset;
} ferry_slice;

/*
 * Read or write part of a segment, whatever its layout. FERRY_WRITING_PADDED is for a caller that
 * owns the rest of every unit that it touches.
 */
int ferry_submit_slice(ferry_file *file, ferry_intent intent, const ferry_segment *whole,
                       ferry_slice slice, ferry_request **request);

#endif
