#include "optim/chunk_map.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"

/* Each parameter starts on a cache line. */
#define LINE_ELEMENTS (64 / sizeof(float))
#define BLOCK_ELEMENTS (FERRY_UNIT / sizeof(float))
#define MOST_ELEMENTS ((uint64_t)1 << 48)

int ferry_atlas_measure(const uint64_t *elements, size_t count, uint64_t *total)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (elements[i] > MOST_ELEMENTS - sum)
            return ferry_reject(-EINVAL, NULL, "the parameters have more than 2^48 elements");
        sum += ferry_align_up(elements[i], LINE_ELEMENTS);
    }
    *total = ferry_align_up(sum, BLOCK_ELEMENTS);
    return 0;
}

int ferry_atlas_add(ferry_atlas *atlas, const uint64_t *elements, size_t count)
{
    uint64_t total;
    int rc = ferry_atlas_measure(elements, count, &total);
    if (rc < 0)
        return rc;
    const size_t new_chunks = (total + atlas->chunk_elements - 1) / atlas->chunk_elements;
    /* One spare, because a size of 0 would free the array. */
    ferry_place *places =
        reallocarray(atlas->places, atlas->place_count + count + 1, sizeof *places);
    if (!places)
        return ferry_no_memory();
    atlas->places = places;
    ferry_chunk *chunks =
        reallocarray(atlas->chunks, atlas->chunk_count + new_chunks + 1, sizeof *chunks);
    if (!chunks)
        return ferry_no_memory();
    atlas->chunks = chunks;

    uint64_t start = atlas->chunk_count * atlas->chunk_elements;
    for (size_t i = 0; i < count; i++) {
        places[atlas->place_count++] = (ferry_place){start, elements[i]};
        start += ferry_align_up(elements[i], LINE_ELEMENTS);
    }
    for (uint64_t done = 0; done < total; done += atlas->chunk_elements)
        chunks[atlas->chunk_count++] =
            (ferry_chunk){.elements = ferry_min(atlas->chunk_elements, total - done)};
    return 0;
}

static int append(ferry_pieces *pieces, ferry_piece piece)
{
    if (pieces->count == pieces->capacity) {
        const size_t capacity = ferry_max(64, 2 * pieces->capacity);
        ferry_piece *items = reallocarray(pieces->items, capacity, sizeof *items);
        if (!items)
            return ferry_no_memory();
        pieces->items = items;
        pieces->capacity = capacity;
    }
    pieces->items[pieces->count++] = piece;
    return 0;
}

int ferry_atlas_cut(const ferry_atlas *atlas, size_t parameter, uint64_t first, uint64_t count,
                    size_t owner, ferry_parts parts, ferry_pieces *pieces)
{
    for (const uint64_t end = first + count; first < end;) {
        const uint64_t position = atlas->places[parameter].start + first;
        const uint32_t offset = position % atlas->chunk_elements;
        const uint32_t length = ferry_min(end - first, atlas->chunk_elements - offset);
        int rc = append(pieces, (ferry_piece){position / atlas->chunk_elements, owner, first,
                                              offset, length, parts});
        if (rc < 0)
            return rc;
        first += length;
    }
    return 0;
}

static int compare_pieces(const void *left, const void *right)
{
    const ferry_piece *a = left, *b = right;
    if (a->chunk != b->chunk)
        return a->chunk < b->chunk ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

void ferry_pieces_sort(ferry_pieces *pieces)
{
    if (pieces->count)
        qsort(pieces->items, pieces->count, sizeof *pieces->items, compare_pieces);
}

void ferry_atlas_destroy(ferry_atlas *atlas)
{
    free(atlas->places);
    free(atlas->chunks);
}
