/* An array of structs that each start with a ferry_text, and a hash table over those names. */
#ifndef FERRY_CHECKPOINT_NAME_MAP_H
#define FERRY_CHECKPOINT_NAME_MAP_H

#include "tensorferry.h"

typedef struct ferry_name_map {
    void *items; /* In the order added. Adding moves them. */
    size_t item_size, count;
    uint32_t *slots; /* An item's index plus one, or 0. */
    size_t slot_count;
} ferry_name_map;

#define FERRY_NAME_MAP_OF(type) ((ferry_name_map){.item_size = sizeof(type)})

/* NULL if there is none. */
void *ferry_name_map_find(const ferry_name_map *map, ferry_text name);

/* Find the item, or add one that is zero but for its name, which is not copied. NULL if memory is
 * short. */
void *ferry_name_map_put(ferry_name_map *map, ferry_text name);

/* Leave only the array, which may then be rearranged. */
void ferry_name_map_freeze(ferry_name_map *map);

void ferry_name_map_destroy(ferry_name_map *map);

#endif
