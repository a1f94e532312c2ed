/* A store's disk space over all of its directories: where a value goes, and how much is kept. */
#ifndef FERRY_STORE_SPACE_H
#define FERRY_STORE_SPACE_H

#include "store/area.h"

/* Where a value lies: in its extents laid end to end, after lead bytes of padding. */
typedef struct ferry_place {
    ferry_extent *extents;
    uint64_t lead;
    uint64_t size;
} ferry_place;

typedef struct ferry_volume {
    ferry_area paged, packed;
} ferry_volume;

typedef struct ferry_space {
    ferry_volume *volumes;
    size_t count;
    uint64_t unit;
    uint64_t reserved; /* In each volume. */
    /* The owner keeps these two up to date. */
    uint64_t live_bytes;
    uint64_t settled; /* Every operation up to this one has finished. */
} ferry_space;

/* space starts zeroed. Follow it with ferry_space_destroy(), also on failure. */
int ferry_space_open(ferry_space *space, ferry_engine *engine, const char *const *directories,
                     size_t count);
void ferry_space_destroy(ferry_space *space);

int ferry_space_reserve(ferry_space *space, uint64_t bytes);

/* Find a place for source. It has old's extents if those suit, and otherwise new ones. */
int ferry_space_place(ferry_space *space, const ferry_segment *source, const ferry_place *old,
                      ferry_place *place);

/* Give back to the disk what is neither reserved nor in proportion to the live bytes. */
void ferry_space_trim(ferry_space *space);

#endif
