#include "store/space.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "plan/plan.h"

#define LEAST_SPARE (64 * FERRY_KIB)
#define MOST_SPARE (256 * FERRY_MIB)
/* A value that padding would enlarge by more than one part in this many is packed. */
enum { PADDING_PARTS = 8, SPARE_PARTS = 32 };
/* Disk space per live byte: past the first, it is trimmed to the second. */
static const double most_held = 1.2, trimmed_held = 1.16;

int ferry_space_open(ferry_space *space, ferry_engine *engine, const char *const *directories,
                     size_t count)
{
    space->volumes = calloc(count, sizeof *space->volumes);
    if (!space->volumes)
        return ferry_no_memory();
    for (size_t i = 0; i < count; i++) {
        ferry_volume *volume = &space->volumes[space->count++];
        ferry_extents_init(&volume->packed.map);
        int rc = ferry_area_open(&volume->paged, engine, directories[i], false);
        if (rc == 0)
            rc = ferry_area_open(&volume->packed, engine, directories[i], true);
        if (rc < 0)
            return rc;
        space->unit = ferry_max(space->unit, volume->paged.map.unit);
    }
    return 0;
}

void ferry_space_destroy(ferry_space *space)
{
    for (size_t i = 0; i < space->count; i++) {
        ferry_area_destroy(&space->volumes[i].paged);
        ferry_area_destroy(&space->volumes[i].packed);
    }
    free(space->volumes);
    *space = (ferry_space){0};
}

static uint64_t used_in(const ferry_volume *volume)
{
    return ferry_area_used(&volume->paged) + ferry_area_used(&volume->packed);
}

static uint64_t held_in(const ferry_volume *volume)
{
    return ferry_area_held(&volume->paged) + ferry_area_held(&volume->packed);
}

static void trim_volume(ferry_volume *volume, uint64_t size, uint64_t settled)
{
    ferry_area_trim(&volume->paged, ferry_area_trim(&volume->packed, size, settled), settled);
}

void ferry_space_trim(ferry_space *space)
{
    uint64_t used = 0;
    for (size_t i = 0; i < space->count; i++)
        used += used_in(&space->volumes[i]);
    const double live_share = used ? (double)space->live_bytes / (double)used : 0;
    for (size_t i = 0; i < space->count; i++) {
        ferry_volume *volume = &space->volumes[i];
        const double live = live_share * (double)used_in(volume);
        const uint64_t held = held_in(volume);
        if (held <= ferry_max(space->reserved, (uint64_t)(most_held * live)) + 4 * LEAST_SPARE)
            continue;
        const uint64_t kept = ferry_max(space->reserved, (uint64_t)(trimmed_held * live));
        trim_volume(volume, held - kept - 2 * LEAST_SPARE, space->settled);
    }
}

int ferry_space_reserve(ferry_space *space, uint64_t bytes)
{
    if (bytes > FERRY_MAX_OFFSET)
        return ferry_argument_error(-EINVAL, NULL, "%" PRIu64 " bytes are more than 2^62", bytes);
    const uint64_t share = (bytes + space->count - 1) / space->count;
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < space->count; i++)
        if (held_in(&space->volumes[i]) < share)
            rc = ferry_area_grow(&space->volumes[i].paged, share - held_in(&space->volumes[i]));
    if (rc == 0)
        space->reserved = share;
    else
        rc =
            ferry_system_error(rc, ferry_last_error()->path, "cannot reserve %" PRIu64 " bytes: %s",
                               bytes, ferry_last_error()->reason);
    ferry_space_trim(space);
    return rc;
}

static int take(ferry_space *space, ferry_volume *volume, bool is_packed, uint64_t size,
                ferry_extent **chain)
{
    ferry_area *area = is_packed ? &volume->packed : &volume->paged;
    const uint64_t spare =
        ferry_min(ferry_max(ferry_area_used(area) / SPARE_PARTS, LEAST_SPARE), MOST_SPARE);
    const uint64_t goal = ferry_area_used(area) + size;
    int rc = ferry_area_take(area, size, spare, chain);
    if (rc != -ENOSPC && rc != -EDQUOT)
        return rc;
    /* What we hold may be in the other file, or in pieces: let the file system join them. */
    const uint64_t missing = goal - ferry_area_used(area);
    const uint64_t wanted = ferry_align_up(missing, space->unit);
    if (held_in(volume) - used_in(volume) < wanted)
        return rc;
    trim_volume(volume, wanted + LEAST_SPARE, space->settled);
    return ferry_area_take(area, missing, 0, chain);
}

/* The least used volume among those whose bit in taken is clear. Sets its bit. */
static ferry_volume *choose_volume(const ferry_space *space, uint64_t *taken)
{
    size_t best = (size_t)__builtin_ctzll(~*taken);
    for (size_t i = best + 1; i < space->count; i++)
        if (!(*taken >> i & 1) && used_in(&space->volumes[i]) < used_in(&space->volumes[best]))
            best = i;
    *taken |= (uint64_t)1 << best;
    return &space->volumes[best];
}

static int take_stripes(ferry_space *space, bool is_packed, uint64_t room, ferry_extent **chain)
{
    uint64_t taken = 0;
    int rc = 0;
    for (uint64_t left = ferry_max(1, ferry_min(space->count, room / FERRY_SMALLEST_ZERO_COPY));
         rc == 0 && left; left--) {
        const uint64_t stripe = left == 1 ? room : ferry_align_down(room / left, space->unit);
        rc = take(space, choose_volume(space, &taken), is_packed, stripe, chain);
        room -= stripe;
    }
    return rc;
}

static bool suits(const ferry_place *old, bool is_packed, uint64_t least, uint64_t most)
{
    uint64_t room = 0;
    for (const ferry_extent *extent = old->extents; extent; extent = extent->next)
        room += extent->size;
    return old->extents && old->extents->area->is_packed == is_packed && least <= room &&
           room <= most;
}

int ferry_space_place(ferry_space *space, const ferry_segment *source, const ferry_place *old,
                      ferry_place *place)
{
    const uint64_t size = source->size, padded = ferry_align_up(size, space->unit);
    const bool is_large = size >= FERRY_SMALLEST_ZERO_COPY;
    const bool is_packed = !is_large && padded - size > size / PADDING_PARTS;
    *place = (ferry_place){.size = size};
    if (is_large && !source->layout)
        place->lead = (uintptr_t)source->data % FERRY_UNIT;

    /* With the most room, the next source fits wherever in a page it starts. */
    const uint64_t least = is_packed ? size : ferry_align_up(place->lead + size, space->unit);
    const uint64_t most = is_large ? ferry_align_up(FERRY_UNIT - 1 + size, space->unit) : least;
    if (old && suits(old, is_packed, least, most)) {
        place->extents = old->extents;
        return 0;
    }
    int rc = take_stripes(space, is_packed, place->lead ? most : least, &place->extents);
    if (rc == 0)
        return 0;
    ferry_area_release(place->extents, 0);
    if (rc == -ENOMEM)
        return rc;
    return ferry_system_error(rc, ferry_last_error()->path, "cannot store %" PRIu64 " bytes: %s",
                              size, ferry_last_error()->reason);
}
