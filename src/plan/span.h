/* A request's memory, as ranges of the file in the order that the planner needs. */
#ifndef FERRY_PLAN_SPAN_H
#define FERRY_PLAN_SPAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "memory/strided.h"

/* Bits, so that a file can say which kinds its device reaches without staging. */
typedef enum ferry_memory_kind {
    FERRY_MEMORY_HOST = 1 << 0,
    FERRY_MEMORY_STRIDED = 1 << 1,
    /* A GPU's: one that GPUDirect can reach, and one that it can't. */
    FERRY_MEMORY_DEVICE = 1 << 2,
    FERRY_MEMORY_DEVICE_STAGED = 1 << 3
} ferry_memory_kind;

/* One of the caller's segments. */
typedef struct ferry_region {
    char *data;
    uint64_t begin, end; /* In the file. Those of a slice cover the whole, and may wrap below 0. */
    ferry_memory_kind kind;
    ferry_strided *strided;
    uint32_t *checksum; /* The caller's, or NULL. */
    int gpu;
    uint64_t allocation_id;
} ferry_region;

static inline bool ferry_region_is_on_gpu(const ferry_region *region)
{
    return region->kind & (FERRY_MEMORY_DEVICE | FERRY_MEMORY_DEVICE_STAGED);
}

/* The part of a region that takes effect. Never empty. */
typedef struct ferry_span {
    uint64_t begin, end;
    ferry_region *region;
} ferry_span;

/* Where the byte for a file offset lies, in a region that is not strided. */
static inline char *ferry_span_address(const ferry_span *span, uint64_t offset)
{
    return span->region->data + (offset - span->region->begin);
}

/* Sort by place in the file. Returns whether no two overlap. */
bool ferry_spans_sort(ferry_span *spans, size_t count);

/*
 * Cut sorted spans so that each byte comes from the last region of their array that has it.
 * Returns a new array, to be released with free(), or NULL if memory is short.
 */
ferry_span *ferry_spans_last_wins(const ferry_span *spans, size_t *count);

/* Whether two lists share a byte. Each is sorted, and free of overlaps itself. */
bool ferry_spans_meet(const ferry_span *a, size_t a_count, const ferry_span *b, size_t b_count);

#endif
