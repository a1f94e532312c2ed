#include "common/near_miss.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/arithmetic.h"

enum { LONGEST_WORD = 40, SHORTEST_PREFIX = 3 };

/* Insertions, deletions, substitutions and swaps of neighbours each count as one edit. */
static size_t edit_distance(const char *typed, size_t typed_length, const char *name)
{
    size_t name_length = strnlen(name, LONGEST_WORD);
    size_t edits[LONGEST_WORD + 1][LONGEST_WORD + 1] = {{0}};
    for (size_t i = 0; i <= typed_length; i++)
        edits[i][0] = i;
    for (size_t j = 0; j <= name_length; j++)
        edits[0][j] = j;

    for (size_t i = 1; i <= typed_length; i++) {
        for (size_t j = 1; j <= name_length; j++) {
            size_t substitution = tolower((unsigned char)typed[i - 1]) != name[j - 1];
            size_t fewest = ferry_min(edits[i - 1][j], edits[i][j - 1]) + 1;
            fewest = ferry_min(fewest, edits[i - 1][j - 1] + substitution);
            if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1])
                fewest = ferry_min(fewest, edits[i - 2][j - 2] + 1);
            edits[i][j] = fewest;
        }
    }
    return edits[typed_length][name_length];
}

void near_miss_offer(near_miss *search, const char *name)
{
    if (search->length > LONGEST_WORD)
        return;
    size_t distance = edit_distance(search->typed, search->length, name);
    if (search->length >= SHORTEST_PREFIX && strncasecmp(search->typed, name, search->length) == 0)
        distance = ferry_min(distance, 1);

    if (distance <= search->length / 3 && (!search->best || distance < search->distance)) {
        search->best = name;
        search->distance = distance;
    }
}
