/* Copying one part of a larger transfer. */
#ifndef FERRY_MEMORY_COPY_H
#define FERRY_MEMORY_COPY_H

#include <stddef.h>
#include <stdint.h>

/*
 * As memcpy. If the whole transfer is too large to stay in cache, the stores go around it,
 * which saves reading the destination first. memcpy sees only the part, and can't know.
 */
void ferry_copy(void *to, const void *from, size_t size, uint64_t whole_size);

#endif
