/* A store's keys: a hash table that remembers the order of insertion. */
#ifndef FERRY_STORE_TABLE_H
#define FERRY_STORE_TABLE_H

#include "store/space.h"

typedef struct ferry_entry {
    struct ferry_entry *next_in_bucket;
    ferry_link in_order;
    uint32_t hash;

    /* For the store. They start zeroed. */
    ferry_place place;
    uint64_t last_use;
    ferry_request *put;                /* The latest, unless it is known to have succeeded. */
    struct ferry_operation *operation; /* Of that put, until it has been retired. */

    size_t key_size;
    char key[];
} ferry_entry;

typedef struct ferry_table {
    ferry_entry **buckets;
    size_t bucket_count;
    size_t count;
    ferry_link order;
} ferry_table;

void ferry_table_init(ferry_table *table);
/* Frees the entries, but nothing that they point to. */
void ferry_table_destroy(ferry_table *table);

ferry_entry *ferry_table_find(const ferry_table *table, const void *key, size_t key_size);
/* For a key that is not there. NULL if memory is short. */
ferry_entry *ferry_table_add(ferry_table *table, const void *key, size_t key_size);
void ferry_table_remove(ferry_table *table, ferry_entry *entry);

#endif
