/* Every choice of a run comes from its seed, and every broken promise names that seed. */
#ifndef SIMULATOR_CHANCE_H
#define SIMULATOR_CHANCE_H

#include <stdbool.h>
#include <stdint.h>

void chance_start(uint64_t seed);
uint64_t below(uint64_t limit);

static inline bool one_in(uint64_t count)
{
    return below(count) == 0;
}

/* A size or an offset up to largest: often tiny, and often on a page's boundary. */
uint64_t some_extent(uint64_t largest);

/* Changes with every choice, so two runs that end with the same one took the same course. */
uint64_t chance_fingerprint(void);

__attribute__((format(printf, 1, 2), noreturn)) void broken(const char *format, ...);
#define require(condition, ...) ((condition) ? (void)0 : broken(__VA_ARGS__))

#endif
