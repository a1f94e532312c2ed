#include "optim/chunk_map.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"

#define BLOCK_ELEMENTS (FERRY_UNIT / sizeof(float))
#define MOST_ELEMENTS ((uint64_t)1 << 48)

int ferry_chunk_map_measure(const uint64_t *elements, size_t count, const ferry_encoding *encoding,
                            uint64_t *total)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (elements[i] > MOST_ELEMENTS - sum)
            return ferry_argument_error(-EINVAL, NULL,
                                        "the parameters have more than 2^48 elements");
        sum += ferry_align_up(elements[i], encoding->alignment);
    }
    *total = ferry_align_up(sum, BLOCK_ELEMENTS);
    return 0;
}

uint64_t ferry_chunk_map_bytes(const ferry_chunk_map *map, ferry_format format, uint64_t elements)
{
    const uint64_t full = ferry_format_bytes(format, map->chunk_elements);
    const uint64_t last = ferry_format_bytes(format, elements % map->chunk_elements);
    return elements / map->chunk_elements * ferry_align_up(full, FERRY_UNIT) +
           ferry_align_up(last, FERRY_UNIT);
}

int ferry_chunk_map_add(ferry_chunk_map *map, const uint64_t *elements, size_t count,
                        const ferry_encoding *encoding)
{
    uint64_t total;
    int rc = ferry_chunk_map_measure(elements, count, encoding, &total);
    if (rc < 0)
        return rc;
    const size_t new_chunks = (total + map->chunk_elements - 1) / map->chunk_elements;
    /* One spare, because a size of 0 would free the array. */
    ferry_parameter_range *parameters =
        reallocarray(map->parameters, map->parameter_count + count + 1, sizeof *parameters);
    if (!parameters)
        return ferry_no_memory();
    map->parameters = parameters;
    ferry_chunk *chunks =
        reallocarray(map->chunks, map->chunk_count + new_chunks + 1, sizeof *chunks);
    if (!chunks)
        return ferry_no_memory();
    map->chunks = chunks;

    uint64_t start = map->chunk_count * map->chunk_elements;
    for (size_t i = 0; i < count; i++) {
        parameters[map->parameter_count++] = (ferry_parameter_range){start, elements[i]};
        start += ferry_align_up(elements[i], encoding->alignment);
    }
    for (uint64_t done = 0; done < total; done += map->chunk_elements)
        chunks[map->chunk_count++] = (ferry_chunk){
            .encoding = encoding, .elements = ferry_min(map->chunk_elements, total - done)};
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

int ferry_chunk_map_cut(const ferry_chunk_map *map, size_t parameter, uint64_t first,
                        uint64_t count, size_t owner, ferry_parts parts, ferry_pieces *pieces)
{
    for (const uint64_t end = first + count; first < end;) {
        const uint64_t position = map->parameters[parameter].start + first;
        const uint32_t offset = position % map->chunk_elements;
        const uint32_t length = ferry_min(end - first, map->chunk_elements - offset);
        int rc = append(pieces, (ferry_piece){position / map->chunk_elements, owner, first, offset,
                                              length, parts});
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

void ferry_chunk_map_destroy(ferry_chunk_map *map)
{
    free(map->parameters);
    free(map->chunks);
}
