/*
 * Many buffers side by side in one mapping, each freed by itself. A freed buffer's pages go back
 * to the system at once, and the mapping is split only where a whole huge page has come free.
 */
#ifndef FERRY_MEMORY_ARENA_H
#define FERRY_MEMORY_ARENA_H

#include <stdbool.h>
#include <stddef.h>

typedef struct ferry_arena ferry_arena;

/* NULL without memory. Sizes here are whole pages, and not zero. */
ferry_arena *ferry_arena_create(size_t size, bool on_huge_pages);

/* One thread at a time may call these three. */
size_t ferry_arena_room(const ferry_arena *arena);
void *ferry_arena_take(ferry_arena *arena, size_t size);
/* No more will be taken. The arena goes with its last buffer. */
void ferry_arena_close(ferry_arena *arena);

/* From any thread. */
void ferry_arena_give_back(ferry_arena *arena, void *data, size_t size);

#endif
