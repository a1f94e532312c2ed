#ifndef FERRY_PARTS_COPY_H
#define FERRY_PARTS_COPY_H

/* ---- Snapshots --------------------------------------------------------------------- */

typedef struct ferry_copy_range {
    void *into;
    const void *source;
    size_t size;
} ferry_copy_range;

/**
 * Copy ranges of host memory at the memory's full speed, and return when all have arrived.
 *
 * A large total is shared between a few threads, and its stores go around the cache.
 * No destination may overlap a source or another destination.
 *
 * @return 0, or -EINVAL for a NULL address or a total past 2^62, with nothing copied.
 */
FERRY_API int ferry_copy_many(const ferry_copy_range *ranges, size_t count);

#endif
