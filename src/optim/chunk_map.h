/*
 * Where each parameter's state lies. Parameters sit end to end along one line of elements,
 * which is cut into chunks. Each part of each chunk is one value in the store. No I/O here.
 */
#ifndef FERRY_OPTIM_CHUNK_MAP_H
#define FERRY_OPTIM_CHUNK_MAP_H

#include "optim/encoding.h"

/* A set of ferry_adamw_part, a bit each. */
typedef uint8_t ferry_parts;

typedef struct ferry_parameter_range {
    uint64_t start, elements;
} ferry_parameter_range;

typedef struct ferry_chunk {
    const ferry_encoding *encoding;
    uint32_t elements;  /* In use, rounded up to whole disk blocks of floats. */
    ferry_parts stored; /* The other parts are zeros. */
} ferry_chunk;

typedef struct ferry_chunk_map {
    size_t chunk_elements;
    ferry_parameter_range *parameters;
    size_t parameter_count;
    ferry_chunk *chunks;
    size_t chunk_count;
} ferry_chunk_map;

/* The elements that one update or range has in one chunk. */
typedef struct ferry_piece {
    size_t chunk;
    size_t owner;   /* Which update or range. */
    uint64_t first; /* Within the parameter. */
    uint32_t offset, count;
    ferry_parts parts;
} ferry_piece;

typedef struct ferry_pieces {
    ferry_piece *items;
    size_t count, capacity;
} ferry_pieces;

/* How many elements these parameters would take up together, padding included. */
int ferry_chunk_map_measure(const uint64_t *elements, size_t count, const ferry_encoding *encoding,
                            uint64_t *total);

/* The bytes that a part of that many elements takes up, in whole disk blocks for each chunk. */
uint64_t ferry_chunk_map_bytes(const ferry_chunk_map *map, ferry_format format, uint64_t elements);

/* Append parameters, beginning a new chunk. All or none. */
int ferry_chunk_map_add(ferry_chunk_map *map, const uint64_t *elements, size_t count,
                        const ferry_encoding *encoding);

/* Append the pieces that make up a range of a parameter, which must be in bounds. */
int ferry_chunk_map_cut(const ferry_chunk_map *map, size_t parameter, uint64_t first,
                        uint64_t count, size_t owner, ferry_parts parts, ferry_pieces *pieces);

/* By chunk, and then by offset. */
void ferry_pieces_sort(ferry_pieces *pieces);

void ferry_chunk_map_destroy(ferry_chunk_map *map);

#endif
