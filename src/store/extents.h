/*
 * The map of one file: a row of extents, each used, free or a hole. Free ones and holes are
 * merged with their like and sorted into bins by size, so every operation takes constant time.
 * It does no I/O.
 */
#ifndef FERRY_STORE_EXTENTS_H
#define FERRY_STORE_EXTENTS_H

#include <stdint.h>

#include "base/list.h"

typedef enum ferry_extent_state {
    FERRY_EXTENT_FREE, /* It has disk space. */
    FERRY_EXTENT_HOLE,
    FERRY_EXTENT_USED
} ferry_extent_state;

typedef struct ferry_extent {
    ferry_link in_row;
    ferry_link in_bin;
    uint64_t offset, size;
    ferry_extent_state state;
    uint64_t last_use; /* The number of the latest operation that may touch it. */
    /* For the user of a used extent. */
    struct ferry_area *area;
    struct ferry_extent *next;
} ferry_extent;

enum { FERRY_BIN_WORDS = 8, FERRY_BINS = 64 * FERRY_BIN_WORDS };

typedef struct ferry_extents {
    ferry_link row;
    uint64_t unit; /* What a hole is a multiple of. Set it before adding extents. */
    uint64_t end;
    uint64_t bytes[FERRY_EXTENT_USED + 1]; /* In each state. */
    struct ferry_bins {
        uint64_t occupied[FERRY_BIN_WORDS];
        ferry_link lists[FERRY_BINS];
    } bins[FERRY_EXTENT_USED];
} ferry_extents;

void ferry_extents_init(ferry_extents *map);
void ferry_extents_destroy(ferry_extents *map);

/* Lengthen the row by a hole. Returns the hole at its end, or NULL if memory is short. */
ferry_extent *ferry_extents_extend(ferry_extents *map, uint64_t size);

/*
 * Give part of an extent another state. Returns the extent that now holds that part, or NULL if
 * memory is short, which can't be if the part is the whole.
 */
ferry_extent *ferry_extents_mark(ferry_extents *map, ferry_extent *extent, uint64_t offset,
                                 uint64_t size, ferry_extent_state state);

/* These find an extent that is not used, or NULL. Sizes within an eighth count as equal. */

/* The smallest that holds size. */
ferry_extent *ferry_extents_fit(const ferry_extents *map, ferry_extent_state state, uint64_t size);
ferry_extent *ferry_extents_largest(const ferry_extents *map, ferry_extent_state state);
/* The smallest free one that holds a whole unit, and was last used no later than settled. */
ferry_extent *ferry_extents_idle(const ferry_extents *map, uint64_t settled);

#endif
