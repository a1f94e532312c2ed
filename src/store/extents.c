#include "store/extents.h"

#include <stdlib.h>

#include "base/arithmetic.h"

/* Each power of two is cut into 2^STEP_BITS bins. */
enum { STEP_BITS = 3, CANDIDATES = 8 };

static unsigned bin_of(uint64_t size)
{
    const unsigned power = 63 - (unsigned)__builtin_clzll(size | 1U << STEP_BITS);
    return ((power - STEP_BITS) << STEP_BITS) + (unsigned)(size >> (power - STEP_BITS));
}

/* The first occupied bin from this one on, or FERRY_BINS. */
static unsigned next_bin(const struct ferry_bins *bins, unsigned bin)
{
    for (; bin < FERRY_BINS; bin = (bin | 63) + 1) {
        const uint64_t ahead = bins->occupied[bin / 64] >> bin % 64;
        if (ahead)
            return bin + (unsigned)__builtin_ctzll(ahead);
    }
    return FERRY_BINS;
}

static ferry_extent *first_in(const struct ferry_bins *bins, unsigned bin)
{
    return FERRY_OWNER(bins->lists[bin].next, ferry_extent, in_bin);
}

static bool holds_unit(const ferry_extents *map, const ferry_extent *extent)
{
    return ferry_align_up(extent->offset, map->unit) + map->unit <= extent->offset + extent->size;
}

static void enter(ferry_extents *map, ferry_extent *extent)
{
    map->bytes[extent->state] += extent->size;
    if (extent->state == FERRY_EXTENT_USED)
        return;
    struct ferry_bins *bins = &map->bins[extent->state];
    const unsigned bin = bin_of(extent->size);
    /* A bin's oldest is first, except where only some hold a whole unit: then one that does is. */
    if (extent->size < 2 * map->unit && holds_unit(map, extent))
        ferry_list_push_front(&bins->lists[bin], &extent->in_bin);
    else
        ferry_list_push_back(&bins->lists[bin], &extent->in_bin);
    bins->occupied[bin / 64] |= (uint64_t)1 << bin % 64;
}

static void leave(ferry_extents *map, ferry_extent *extent)
{
    map->bytes[extent->state] -= extent->size;
    if (extent->state == FERRY_EXTENT_USED)
        return;
    struct ferry_bins *bins = &map->bins[extent->state];
    const unsigned bin = bin_of(extent->size);
    ferry_list_remove(&extent->in_bin);
    if (ferry_list_empty(&bins->lists[bin]))
        bins->occupied[bin / 64] &= ~((uint64_t)1 << bin % 64);
}

static void absorb(ferry_extents *map, ferry_extent *extent, ferry_link *neighbour)
{
    if (neighbour == &map->row || extent->state == FERRY_EXTENT_USED)
        return;
    ferry_extent *other = FERRY_OWNER(neighbour, ferry_extent, in_row);
    if (other->state != extent->state)
        return;
    leave(map, other);
    ferry_list_remove(neighbour);
    extent->offset = ferry_min(extent->offset, other->offset);
    extent->size += other->size;
    extent->last_use = ferry_max(extent->last_use, other->last_use);
    free(other);
}

static ferry_extent *merge_and_enter(ferry_extents *map, ferry_extent *extent)
{
    absorb(map, extent, extent->in_row.previous);
    absorb(map, extent, extent->in_row.next);
    enter(map, extent);
    return extent;
}

void ferry_extents_init(ferry_extents *map)
{
    *map = (ferry_extents){0};
    ferry_list_init(&map->row);
    for (unsigned state = 0; state < FERRY_EXTENT_USED; state++)
        for (unsigned bin = 0; bin < FERRY_BINS; bin++)
            ferry_list_init(&map->bins[state].lists[bin]);
}

void ferry_extents_destroy(ferry_extents *map)
{
    FERRY_LIST_EACH (link, &map->row)
        free(FERRY_OWNER(link, ferry_extent, in_row));
    ferry_extents_init(map);
}

ferry_extent *ferry_extents_extend(ferry_extents *map, uint64_t size)
{
    ferry_extent *hole = malloc(sizeof *hole);
    if (!hole)
        return NULL;
    *hole = (ferry_extent){.offset = map->end, .size = size, .state = FERRY_EXTENT_HOLE};
    map->end += size;
    ferry_list_push_back(&map->row, &hole->in_row);
    return merge_and_enter(map, hole);
}

/* Put what is left of whole, from begin to end, into the row after a link. */
static void keep_rest(ferry_extents *map, ferry_extent *rest, const ferry_extent *whole,
                      uint64_t begin, uint64_t end, ferry_link *after)
{
    *rest = (ferry_extent){
        .offset = begin, .size = end - begin, .state = whole->state, .last_use = whole->last_use};
    ferry_list_push_front(after, &rest->in_row);
    enter(map, rest);
}

ferry_extent *ferry_extents_mark(ferry_extents *map, ferry_extent *extent, uint64_t offset,
                                 uint64_t size, ferry_extent_state state)
{
    const uint64_t end = extent->offset + extent->size;
    const bool has_head = offset > extent->offset, has_tail = offset + size < end;
    ferry_extent *head = has_head ? malloc(sizeof *head) : NULL;
    ferry_extent *tail = has_tail ? malloc(sizeof *tail) : NULL;
    if ((has_head && !head) || (has_tail && !tail)) {
        free(head);
        free(tail);
        return NULL;
    }
    leave(map, extent);
    if (head)
        keep_rest(map, head, extent, extent->offset, offset, extent->in_row.previous);
    if (tail)
        keep_rest(map, tail, extent, offset + size, end, &extent->in_row);
    extent->offset = offset;
    extent->size = size;
    extent->state = state;
    return merge_and_enter(map, extent);
}

ferry_extent *ferry_extents_fit(const ferry_extents *map, ferry_extent_state state, uint64_t size)
{
    const struct ferry_bins *bins = &map->bins[state];
    const unsigned own = bin_of(size);
    const ferry_link *link = bins->lists[own].next;
    for (unsigned i = 0; i < CANDIDATES && link != &bins->lists[own]; i++, link = link->next)
        if (FERRY_OWNER(link, ferry_extent, in_bin)->size >= size)
            return FERRY_OWNER(link, ferry_extent, in_bin);
    const unsigned bin = next_bin(bins, own + 1);
    return bin < FERRY_BINS ? first_in(bins, bin) : NULL;
}

ferry_extent *ferry_extents_largest(const ferry_extents *map, ferry_extent_state state)
{
    const struct ferry_bins *bins = &map->bins[state];
    for (unsigned word = FERRY_BIN_WORDS; word--;)
        if (bins->occupied[word])
            return first_in(bins, 64 * word + 63 - (unsigned)__builtin_clzll(bins->occupied[word]));
    return NULL;
}

ferry_extent *ferry_extents_idle(const ferry_extents *map, uint64_t settled)
{
    const struct ferry_bins *bins = &map->bins[FERRY_EXTENT_FREE];
    for (unsigned bin = next_bin(bins, bin_of(map->unit)); bin < FERRY_BINS;
         bin = next_bin(bins, bin + 1))
        if (first_in(bins, bin)->last_use <= settled && holds_unit(map, first_in(bins, bin)))
            return first_in(bins, bin);
    return NULL;
}
