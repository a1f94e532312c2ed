#include "store/area.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "store/scratch.h"

/* Free extents too small to hold this share of a value are left alone, to keep its I/O large. */
enum { MOST_PIECES = 4 };

int ferry_area_open(ferry_area *area, ferry_engine *engine, const char *directory, bool is_packed)
{
    ferry_extents_init(&area->map);
    area->is_packed = is_packed;
    int rc = ferry_file_open_unnamed(engine, directory, &area->file);
    if (rc == 0)
        area->map.unit = ferry_file_get_facts(area->file).unit;
    return rc;
}

void ferry_area_destroy(ferry_area *area)
{
    ferry_file_free(area->file);
    area->file = NULL;
    ferry_extents_destroy(&area->map);
}

/* Returns the free extent through grown. */
static int grow(ferry_area *area, uint64_t size, ferry_extent **grown)
{
    ferry_extents *map = &area->map;
    size = ferry_align_up(size, area->map.unit);
    ferry_extent *hole = ferry_extents_fit(map, FERRY_EXTENT_HOLE, size);
    const uint64_t offset = hole ? hole->offset : map->end;
    int rc = ferry_scratch_allocate(area->file, offset, size);
    if (rc < 0)
        return rc;
    if (!hole)
        hole = ferry_extents_extend(map, size);
    *grown = hole ? ferry_extents_mark(map, hole, offset, size, FERRY_EXTENT_FREE) : NULL;
    if (*grown)
        return 0;
    (void)ferry_scratch_punch(area->file, offset, size);
    return ferry_no_memory();
}

int ferry_area_grow(ferry_area *area, uint64_t size)
{
    ferry_extent *grown;
    return grow(area, size, &grown);
}

static int find_free(ferry_area *area, uint64_t wanted, uint64_t least, uint64_t spare,
                     ferry_extent **found)
{
    *found = ferry_extents_fit(&area->map, FERRY_EXTENT_FREE, wanted);
    if (!*found)
        *found = ferry_extents_largest(&area->map, FERRY_EXTENT_FREE);
    if (*found && (*found)->size >= ferry_min(wanted, least))
        return 0;
    return grow(area, wanted + spare, found) == 0 ? 0 : grow(area, wanted, found);
}

int ferry_area_take(ferry_area *area, uint64_t size, uint64_t spare, ferry_extent **chain)
{
    const uint64_t least = area->is_packed ? size : size / MOST_PIECES;
    while (size) {
        ferry_extent *extent;
        int rc = find_free(area, size, least, spare, &extent);
        if (rc < 0)
            return rc;
        extent = ferry_extents_mark(&area->map, extent, extent->offset,
                                    ferry_min(size, extent->size), FERRY_EXTENT_USED);
        if (!extent)
            return ferry_no_memory();
        extent->area = area;
        extent->next = *chain;
        *chain = extent;
        size -= extent->size;
    }
    return 0;
}

void ferry_area_release(ferry_extent *chain, uint64_t last_use)
{
    for (ferry_extent *extent = chain, *next; extent; extent = next) {
        next = extent->next;
        extent->last_use = ferry_max(extent->last_use, last_use);
        ferry_extents_mark(&extent->area->map, extent, extent->offset, extent->size,
                           FERRY_EXTENT_FREE);
    }
}

uint64_t ferry_area_trim(ferry_area *area, uint64_t size, uint64_t settled)
{
    /* Smallest first, being the least use. */
    for (ferry_extent *extent; size && (extent = ferry_extents_idle(&area->map, settled));) {
        const uint64_t end = ferry_align_down(extent->offset + extent->size, area->map.unit);
        const uint64_t length = ferry_min(end - ferry_align_up(extent->offset, area->map.unit),
                                          ferry_align_up(size, area->map.unit));
        if (!ferry_scratch_punch(area->file, end - length, length) ||
            !ferry_extents_mark(&area->map, extent, end - length, length, FERRY_EXTENT_HOLE))
            break;
        size -= ferry_min(size, length);
    }
    return size;
}
