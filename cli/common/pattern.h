/* Data that no drive can compress or deduplicate, and that can be checked without a copy. */
#ifndef CLI_COMMON_PATTERN_H
#define CLI_COMMON_PATTERN_H

#include <stddef.h>
#include <stdint.h>

/** Names an endless run of bytes. */
typedef uint64_t pattern;

/** A pattern unrelated to parent, and to the one that any other number gives. */
pattern pattern_derive(pattern parent, uint64_t number);

/** Fill data with the pattern's first size bytes. */
void pattern_fill(pattern bytes, unsigned char *data, size_t size);

/** How many leading bytes of data match the pattern from offset, a multiple of 8, onwards. */
size_t pattern_match(pattern bytes, uint64_t offset, const unsigned char *data, size_t size);

#endif
