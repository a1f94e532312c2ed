/* The text of a header and of a shard index. Release each with free(). */
#ifndef FERRY_CHECKPOINT_WRITE_JSON_H
#define FERRY_CHECKPOINT_WRITE_JSON_H

#include "checkpoint/write/item.h"

typedef struct ferry_json_text {
    char *text;
    size_t size;
} ferry_json_text;

/* The "__metadata__" member, or empty text for NULL. */
int ferry_json_of_metadata(const ferry_metadata *metadata, size_t count, const char *path,
                           ferry_json_text *json);

/* A header for data in this order, up to its padding. */
int ferry_json_of_header(ferry_json_text metadata, ferry_item *const *items, size_t count,
                         ferry_json_text *json);

typedef struct ferry_shard_name {
    char text[112];
} ferry_shard_name;

int ferry_json_of_index(const ferry_items *items, const ferry_shard_name *shards,
                        ferry_json_text *json);

#endif
