/* Seeded numbers and bytes. */
#ifndef TEST_RANDOM_H
#define TEST_RANDOM_H

#include <stddef.h>
#include <stdint.h>

uint64_t random_below(uint64_t *seed, uint64_t limit);
void fill_random(void *data, size_t size, uint64_t seed);
/* Page-aligned; release with free(). */
char *random_bytes(size_t size, uint64_t seed);

#endif
