#include "memory/staging.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "memory/buffer.h"

int ferry_staging_init(ferry_staging *staging, size_t size)
{
    *staging = (ferry_staging){.units = size / FERRY_UNIT};
    size = staging->units * FERRY_UNIT;
    staging->taken = calloc(staging->units / 64 + 1, sizeof *staging->taken);
    staging->memory = ferry_map_huge(size);
    /* Shared with a child, a page could move away from under the device. */
    if (!staging->taken || !staging->memory || madvise(staging->memory, size, MADV_DONTFORK) < 0) {
        ferry_staging_destroy(staging);
        return ferry_errno_error(-ENOMEM, NULL, "cannot allocate %zu bytes of staging", size);
    }
    return 0;
}

void ferry_staging_destroy(ferry_staging *staging)
{
    if (staging->memory)
        ferry_unmap_huge(staging->memory, staging->units * FERRY_UNIT);
    ferry_staging_forget(staging);
}

void ferry_staging_forget(ferry_staging *staging)
{
    free(staging->taken);
    *staging = (ferry_staging){0};
}

/* The first unit in [from, limit) that is taken, or free; limit if there is none. */
static size_t find(const ferry_staging *staging, size_t from, size_t limit, bool taken)
{
    while (from < limit) {
        uint64_t word = staging->taken[from / 64];
        word = (taken ? word : ~word) >> from % 64;
        if (word)
            return ferry_min(from + (size_t)__builtin_ctzll(word), limit);
        from = ferry_align_down(from, 64) + 64;
    }
    return limit;
}

static void toggle(ferry_staging *staging, size_t first, size_t count)
{
    while (count) {
        size_t bits = ferry_min(count, 64 - first % 64);
        staging->taken[first / 64] ^= UINT64_MAX >> (64 - bits) << first % 64;
        first += bits;
        count -= bits;
    }
}

char *ferry_staging_take(ferry_staging *staging, size_t size)
{
    size_t count = ferry_align_up(size, FERRY_UNIT) / FERRY_UNIT;
    for (size_t first = 0;;) {
        first = find(staging, first, staging->units, false);
        if (first + count > staging->units)
            return NULL;
        size_t obstacle = find(staging, first, first + count, true);
        if (obstacle == first + count) {
            toggle(staging, first, count);
            staging->bytes_in_use += count * FERRY_UNIT;
            return staging->memory + first * FERRY_UNIT;
        }
        first = obstacle;
    }
}

void ferry_staging_give_back(ferry_staging *staging, const char *run, size_t size)
{
    size = ferry_align_up(size, FERRY_UNIT);
    toggle(staging, (size_t)(run - staging->memory) / FERRY_UNIT, size / FERRY_UNIT);
    staging->bytes_in_use -= size;
}
