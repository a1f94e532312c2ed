#include "support/random.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"

static uint64_t next_random(uint64_t *seed)
{
    uint64_t mixed = *seed += 0x9e3779b97f4a7c15U; /* SplitMix64 */
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebU;
    return mixed ^ mixed >> 31;
}

uint64_t random_below(uint64_t *seed, uint64_t limit)
{
    return next_random(seed) % limit;
}

void fill_random(void *data, size_t size, uint64_t seed)
{
    for (size_t at = 0; at < size; at += sizeof seed) {
        uint64_t word = next_random(&seed);
        memcpy((char *)data + at, &word, ferry_min(sizeof word, size - at));
    }
}

char *random_bytes(size_t size, uint64_t seed)
{
    void *data = NULL;
    if (posix_memalign(&data, 4096, size ? size : 1) != 0)
        abort();
    fill_random(data, size, seed);
    return data;
}
