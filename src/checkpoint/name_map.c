#include "checkpoint/name_map.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "checkpoint/quote.h"

enum { FIRST_SLOTS = 16 };

/* Names come from files. The table's own address keys the hash, so no file can make them collide.
 */
static uint64_t hash_of(const ferry_name_map *map, ferry_text name)
{
    const uint64_t key = ((uintptr_t)map->slots * 0x9e3779b97f4a7c15U) | 1;
    uint64_t hash = key * (name.size + 1);
    for (size_t at = 0; at < name.size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, name.data + at, ferry_min(sizeof word, name.size - at));
        const unsigned __int128 product = (unsigned __int128)(hash ^ word) * key;
        hash = (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    return (hash * 0x9e3779b97f4a7c15U) >> 32;
}

static ferry_text *item_at(const ferry_name_map *map, size_t index)
{
    return (ferry_text *)((char *)map->items + index * map->item_size);
}

/* The name's slot, or the empty one where it belongs. */
static uint32_t *slot_of(const ferry_name_map *map, ferry_text name)
{
    for (uint64_t at = hash_of(map, name);; at++) {
        uint32_t *slot = &map->slots[at & (map->slot_count - 1)];
        if (!*slot || ferry_text_equals(*item_at(map, *slot - 1), name))
            return slot;
    }
}

/* There is always room for half as many items as slots. */
static bool grow(ferry_name_map *map)
{
    const size_t slot_count = map->slot_count ? 2 * map->slot_count : FIRST_SLOTS;
    void *items =
        slot_count <= UINT32_MAX ? reallocarray(map->items, slot_count / 2, map->item_size) : NULL;
    if (!items)
        return false;
    map->items = items;
    uint32_t *slots = calloc(slot_count, sizeof *slots);
    if (!slots)
        return false;
    free(map->slots);
    map->slots = slots;
    map->slot_count = slot_count;
    for (size_t i = 0; i < map->count; i++)
        *slot_of(map, *item_at(map, i)) = (uint32_t)i + 1;
    return true;
}

void *ferry_name_map_find(const ferry_name_map *map, ferry_text name)
{
    const uint32_t found = map->slots ? *slot_of(map, name) : 0;
    return found ? item_at(map, found - 1) : NULL;
}

void *ferry_name_map_put(ferry_name_map *map, ferry_text name)
{
    if (map->count == map->slot_count / 2 && !grow(map))
        return NULL;
    uint32_t *slot = slot_of(map, name);
    if (!*slot) {
        *(ferry_text *)memset(item_at(map, map->count), 0, map->item_size) = name;
        *slot = (uint32_t)++map->count;
    }
    return item_at(map, *slot - 1);
}

void ferry_name_map_freeze(ferry_name_map *map)
{
    free(map->slots);
    map->slots = NULL;
}

void ferry_name_map_destroy(ferry_name_map *map)
{
    free(map->slots);
    free(map->items);
    *map = (ferry_name_map){.item_size = map->item_size};
}
