/* The index of a sharded model, which says which file holds each tensor. */
#ifndef FERRY_CHECKPOINT_SHARD_INDEX_H
#define FERRY_CHECKPOINT_SHARD_INDEX_H

#include "checkpoint/name_map.h"

typedef struct ferry_shard {
    ferry_text name; /* Within the index's folder, with no "." or empty parts. */
    char *path;      /* Set by ferry_shard_index_locate(). */
} ferry_shard;

typedef struct ferry_listing {
    ferry_text name;
    const char *shard; /* The very pointer that is its shard's name.data. */
} ferry_listing;

typedef struct ferry_shard_index {
    ferry_name_map listings;
    ferry_shard *shards; /* Sorted by name. */
    size_t shard_count;
    uint64_t total_size; /* Of all tensors, as the index states it; 0 if it does not. */
    char *recoded;       /* The text, if it was not UTF-8. */
} ferry_shard_index;

/* Refuse a file that can't be an index, given its first FERRY_HEAD_BYTES. */
int ferry_shard_index_check_head(ferry_text head, uint64_t file_size, const char *path);

/*
 * With no I/O. text[size] must be NUL. The text is overwritten, and the result points into it.
 * On failure there is nothing to destroy.
 */
int ferry_shard_index_parse(char *text, size_t size, const char *path, ferry_shard_index *index);

/* Give each shard its path, and see that a regular file is there. */
int ferry_shard_index_locate(ferry_shard_index *index, const char *path);

const ferry_shard *ferry_shard_of(const ferry_shard_index *index, const ferry_listing *listing);

void ferry_shard_index_destroy(ferry_shard_index *index);

#endif
