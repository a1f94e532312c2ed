/* Finding the name that a mistyped word was meant to be. */
#ifndef CLI_COMMON_NEAR_MISS_H
#define CLI_COMMON_NEAR_MISS_H

#include <stddef.h>

/** Set typed and length, zero the rest, and offer every known name. */
typedef struct near_miss {
    const char *typed;
    size_t length;
    const char *best; /**< NULL while nothing offered is close. */
    size_t distance;
} near_miss;

void near_miss_offer(near_miss *search, const char *name);

#endif
