/* One of a store's files: handing out its space, growing it, and giving space back to the disk. */
#ifndef FERRY_STORE_AREA_H
#define FERRY_STORE_AREA_H

#include "store/extents.h"
#include "tensorferry.h"

typedef struct ferry_area {
    ferry_file *file;
    bool is_packed; /* Values share units. Otherwise every extent is whole units. */
    ferry_extents map;
} ferry_area;

/* Follow it with ferry_area_destroy(), also on failure. */
int ferry_area_open(ferry_area *area, ferry_engine *engine, const char *directory, bool is_packed);
void ferry_area_destroy(ferry_area *area);

static inline uint64_t ferry_area_used(const ferry_area *area)
{
    return area->map.bytes[FERRY_EXTENT_USED];
}

/* How much of it has disk space. */
static inline uint64_t ferry_area_held(const ferry_area *area)
{
    return ferry_area_used(area) + area->map.bytes[FERRY_EXTENT_FREE];
}

/* Take at least size more bytes from the disk, as one free extent. */
int ferry_area_grow(ferry_area *area, uint64_t size);

/*
 * Take size bytes, as a few extents that are put at the head of *chain. On failure some may have
 * been. If the area has to grow, it tries to grow by spare bytes more.
 */
int ferry_area_take(ferry_area *area, uint64_t size, uint64_t spare, ferry_extent **chain);

/* Free a chain of extents, in whatever areas, which no operation after last_use touches. */
void ferry_area_release(ferry_extent *chain, uint64_t last_use);

/*
 * Give about size bytes back to the disk, from free extents that no operation after settled has
 * touched. Returns how many it could not.
 */
uint64_t ferry_area_trim(ferry_area *area, uint64_t size, uint64_t settled);

#endif
