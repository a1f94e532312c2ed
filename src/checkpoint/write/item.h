/* What a writer keeps of each tensor. */
#ifndef FERRY_CHECKPOINT_WRITE_ITEM_H
#define FERRY_CHECKPOINT_WRITE_ITEM_H

#include "checkpoint/dtypes.h"
#include "tensorferry.h"

typedef struct ferry_item {
    ferry_text name;
    const ferry_dtype *dtype;
    uint64_t size;
    size_t number; /* How many were added before it. */
    size_t shard;
    uint64_t draft_offset;
    uint32_t checksum;
    size_t dimensions;
    int64_t shape[];
} ferry_item;

/* Items in the order added, with no name twice. Starts zeroed. */
typedef struct ferry_items {
    ferry_item **all;
    size_t count, capacity;
    void *by_name;
} ferry_items;

/* Check and add all of the tensors, or none. Their data is not looked at. */
int ferry_items_add(ferry_items *items, const ferry_tensor *tensors, size_t count,
                    const char *path);

/* Remove all but the first count. */
void ferry_items_shorten(ferry_items *items, size_t count);

void ferry_items_free(ferry_items *items);

/* Into the stock library's order, which also aligns every tensor for its dtype. */
void ferry_items_sort(ferry_item **items, size_t count);

bool ferry_is_utf8(ferry_text text);

#endif
