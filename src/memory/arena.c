#include "memory/arena.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "memory/buffer.h"

#define UNIT FERRY_HUGE_PAGE

struct ferry_arena {
    char *data;
    size_t size, taken;
    bool on_huge_pages;
    atomic_bool has_holes;
    atomic_size_t references; /* Its buffers, and one more until it is closed. */
    /* For each unit: the buffers that touch it, and one more while some of it can be taken. */
    atomic_uint users[];
};

static size_t units_up_to(size_t end)
{
    return ferry_align_up(end, UNIT) / UNIT;
}

ferry_arena *ferry_arena_create(size_t size, bool on_huge_pages)
{
    char *data = ferry_map_huge(size);
    if (!data)
        return NULL;
    const size_t units = units_up_to(size);
    ferry_arena *arena = calloc(1, sizeof *arena + units * sizeof *arena->users);
    if (!arena) {
        ferry_unmap_huge(data, size);
        return NULL;
    }
    if (!on_huge_pages)
        madvise(data, size, MADV_NOHUGEPAGE);
    arena->data = data;
    arena->size = size;
    arena->on_huge_pages = on_huge_pages;
    atomic_init(&arena->references, 1);
    for (size_t unit = 0; unit < units; unit++)
        atomic_init(&arena->users[unit], 1);
    return arena;
}

static void unmap(const ferry_arena *arena, size_t first, size_t end)
{
    if (first < end)
        ferry_unmap_huge(arena->data + first * UNIT,
                         ferry_min(end * UNIT, arena->size) - first * UNIT);
}

/* Stop using some units, and unmap each run of them that has no other user. */
static void leave(ferry_arena *arena, size_t first, size_t end)
{
    for (size_t unit = first; unit < end; unit++)
        if (atomic_fetch_sub(&arena->users[unit], 1) > 1) {
            unmap(arena, first, unit);
            first = unit + 1;
        }
    unmap(arena, first, end);
}

static void release(ferry_arena *arena)
{
    if (atomic_fetch_sub(&arena->references, 1) == 1)
        free(arena);
}

size_t ferry_arena_room(const ferry_arena *arena)
{
    return arena->size - arena->taken;
}

void *ferry_arena_take(ferry_arena *arena, size_t size)
{
    assert(size && size <= ferry_arena_room(arena));
    const size_t begin = arena->taken;
    arena->taken += size;
    arena->references++;
    /* The buffer takes the place of the arena itself in each unit that it fills up. */
    if (arena->taken % UNIT)
        arena->users[arena->taken / UNIT]++;
    return arena->data + begin;
}

void ferry_arena_close(ferry_arena *arena)
{
    leave(arena, arena->taken / UNIT, units_up_to(arena->size));
    release(arena);
}

/* Free what a range has of a unit that others still use. */
static void discard(ferry_arena *arena, size_t unit, size_t begin, size_t end)
{
    if (arena->users[unit] == 1)
        return;
    begin = ferry_max(begin, unit * UNIT);
    end = ferry_min(end, (unit + 1) * UNIT);
    /* Part of a huge page stays allocated until the page is split, which this advice does. */
    if (arena->on_huge_pages)
        madvise(arena->data + begin, (size_t)getpagesize(), MADV_FREE);
    madvise(arena->data + begin, end - begin, MADV_DONTNEED);
}

void ferry_arena_give_back(ferry_arena *arena, void *data, size_t size)
{
    /* Otherwise khugepaged would fill the holes again. */
    if (arena->on_huge_pages && !atomic_exchange(&arena->has_holes, true))
        madvise(arena->data, arena->size, MADV_NOHUGEPAGE);
    const size_t begin = (size_t)((char *)data - arena->data), end = begin + size;
    const size_t first = begin / UNIT, last = (end - 1) / UNIT;
    /* Before leaving: after that, the addresses may be someone else's. */
    discard(arena, first, begin, end);
    if (last != first)
        discard(arena, last, begin, end);
    leave(arena, first, last + 1);
    release(arena);
}
