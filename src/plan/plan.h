/* Cuts spans into device requests, one at a time. It does no I/O and touches no data. */
#ifndef FERRY_PLAN_PLAN_H
#define FERRY_PLAN_PLAN_H

#include "base/arithmetic.h"
#include "plan/span.h"

/* Below this, copying a span costs less than a request of its own, unless it is whole units. */
#define FERRY_SMALLEST_ZERO_COPY (256 * FERRY_KIB)

/* What a file's device takes. Both sizes are multiples of the alignment. */
typedef struct ferry_geometry {
    uint64_t alignment; /* Of offsets and lengths; 1 through the page cache. */
    uint64_t memory_alignment;
    uint64_t zero_copy_size; /* The longest block of each route. */
    uint64_t staged_size;
    unsigned reachable;  /* The ferry_memory_kinds that need no staging. */
    bool writes_exactly; /* FERRY_EXACT in place of FERRY_EDGE. */
} ferry_geometry;

typedef enum ferry_intent {
    FERRY_READING,
    FERRY_WRITING,
    /* Writing, where the rest of each partly covered unit is ours to overwrite with zeros. */
    FERRY_WRITING_PADDED
} ferry_intent;

typedef enum ferry_route {
    FERRY_ZERO_COPY, /* Straight to or from one span's memory. */
    FERRY_STAGED,
    FERRY_EDGE, /* One unit, partly someone else's: read it, patch it, write it. */
    FERRY_EXACT /* Part of one unit, with no gaps: stage it, and write only those bytes. */
} ferry_route;

typedef struct ferry_block {
    ferry_route route;
    uint64_t offset, length; /* The aligned range for the device. */
    uint64_t begin, end;     /* Within it, the first and last of the request's bytes. */
    const ferry_span *spans; /* Whose bytes in [begin, end) these are; there may be gaps. */
    size_t span_count;
} ferry_block;

typedef struct ferry_plan {
    ferry_geometry geometry;
    ferry_intent intent;
    const ferry_span *first, *next, *end;
    uint64_t position; /* The next byte of the next span. */
} ferry_plan;

/* spans are sorted, and there is at least one. Only a read's may overlap. */
void ferry_plan_start(ferry_plan *plan, const ferry_geometry *geometry, ferry_intent intent,
                      const ferry_span *spans, size_t count);

static inline bool ferry_plan_is_finished(const ferry_plan *plan)
{
    return plan->next == plan->end;
}

ferry_block ferry_plan_next(ferry_plan *plan);

/* The part of the block's span number index that lies in the block. */
ferry_span ferry_block_piece(const ferry_block *block, size_t index);

#endif
