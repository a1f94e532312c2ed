#include "common/pattern.h"

#include <string.h>

enum { WORD_BYTES = sizeof(uint64_t) };

/* SplitMix64: any word can be computed without those before it. */
static uint64_t word_at(pattern bytes, uint64_t index)
{
    uint64_t word = bytes + (index + 1) * 0x9E3779B97F4A7C15U;
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9U;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBU;
    return word ^ (word >> 31);
}

pattern pattern_derive(pattern parent, uint64_t number)
{
    return word_at(parent, number);
}

void pattern_fill(pattern bytes, unsigned char *data, size_t size)
{
    size_t words = size / WORD_BYTES;
    for (size_t i = 0; i < words; i++) {
        uint64_t word = word_at(bytes, i);
        memcpy(data + i * WORD_BYTES, &word, WORD_BYTES);
    }
    uint64_t tail = word_at(bytes, words);
    memcpy(data + words * WORD_BYTES, &tail, size % WORD_BYTES);
}

size_t pattern_match(pattern bytes, uint64_t offset, const unsigned char *data, size_t size)
{
    size_t matched = 0;
    uint64_t word = word_at(bytes, offset / WORD_BYTES);
    while (size - matched >= WORD_BYTES && memcmp(data + matched, &word, WORD_BYTES) == 0) {
        matched += WORD_BYTES;
        word = word_at(bytes, (offset + matched) / WORD_BYTES);
    }

    unsigned char expected[WORD_BYTES];
    memcpy(expected, &word, WORD_BYTES);
    for (size_t i = 0; i < WORD_BYTES && matched < size && data[matched] == expected[i]; i++)
        matched++;
    return matched;
}
