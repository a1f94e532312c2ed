/* Sizes and offsets. Alignments are powers of two. */
#ifndef FERRY_BASE_ARITHMETIC_H
#define FERRY_BASE_ARITHMETIC_H

#include <stdint.h>

#define FERRY_KIB ((uint64_t)1 << 10)
#define FERRY_MIB ((uint64_t)1 << 20)
#define FERRY_GIB ((uint64_t)1 << 30)
/* The smallest unit of staging and of direct I/O. */
#define FERRY_UNIT (4 * FERRY_KIB)
/* No range ends past this, so sums and rounding never overflow an off_t. */
#define FERRY_MAX_OFFSET ((uint64_t)1 << 62)

static inline uint64_t ferry_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t ferry_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t ferry_align_down(uint64_t value, uint64_t alignment)
{
    return value & ~(alignment - 1);
}

static inline uint64_t ferry_align_up(uint64_t value, uint64_t alignment)
{
    return ferry_align_down(value + alignment - 1, alignment);
}

#endif
