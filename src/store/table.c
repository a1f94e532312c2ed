#include "store/table.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_BUCKETS = 64 };

static ferry_entry **bucket_of(const ferry_table *table, uint32_t hash)
{
    /* A CRC is linear, so its low bits alone would let regular keys pile up. */
    return &table->buckets[(hash * 0x9e3779b97f4a7c15U >> 32) & (table->bucket_count - 1)];
}

static void link_in(const ferry_table *table, ferry_entry *entry)
{
    ferry_entry **bucket = bucket_of(table, entry->hash);
    entry->next_in_bucket = *bucket;
    *bucket = entry;
}

static bool double_buckets(ferry_table *table)
{
    const size_t count = table->bucket_count ? 2 * table->bucket_count : FIRST_BUCKETS;
    ferry_entry **buckets = calloc(count, sizeof(ferry_entry *));
    if (!buckets)
        return false;
    free((void *)table->buckets);
    table->buckets = buckets;
    table->bucket_count = count;
    FERRY_LIST_EACH (link, &table->order)
        link_in(table, FERRY_OWNER(link, ferry_entry, in_order));
    return true;
}

void ferry_table_init(ferry_table *table)
{
    *table = (ferry_table){0};
    ferry_list_init(&table->order);
}

void ferry_table_destroy(ferry_table *table)
{
    FERRY_LIST_EACH (link, &table->order)
        free(FERRY_OWNER(link, ferry_entry, in_order));
    free((void *)table->buckets);
    ferry_table_init(table);
}

ferry_entry *ferry_table_find(const ferry_table *table, const void *key, size_t key_size)
{
    if (!table->count)
        return NULL;
    const uint32_t hash = ferry_crc32(0, key, key_size);
    ferry_entry *entry = *bucket_of(table, hash);
    while (entry && (entry->hash != hash || entry->key_size != key_size ||
                     (key_size && memcmp(entry->key, key, key_size) != 0)))
        entry = entry->next_in_bucket;
    return entry;
}

ferry_entry *ferry_table_add(ferry_table *table, const void *key, size_t key_size)
{
    if (table->count == table->bucket_count && !double_buckets(table))
        return NULL;
    ferry_entry *entry = calloc(1, sizeof *entry + key_size);
    if (!entry)
        return NULL;
    entry->hash = ferry_crc32(0, key, key_size);
    entry->key_size = key_size;
    if (key_size)
        memcpy(entry->key, key, key_size);
    link_in(table, entry);
    ferry_list_push_back(&table->order, &entry->in_order);
    table->count++;
    return entry;
}

void ferry_table_remove(ferry_table *table, ferry_entry *entry)
{
    ferry_entry **link = bucket_of(table, entry->hash);
    while (*link != entry)
        link = &(*link)->next_in_bucket;
    *link = entry->next_in_bucket;
    ferry_list_remove(&entry->in_order);
    table->count--;
    free(entry);
}
