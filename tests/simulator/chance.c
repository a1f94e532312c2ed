#include "chance.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "support/random.h"
#include "tensorferry.h"

static uint64_t first_seed, state, fingerprint;

void chance_start(uint64_t seed)
{
    first_seed = seed;
    state = random_below(&seed, UINT64_MAX);
    fingerprint = 0;
}

uint64_t below(uint64_t limit)
{
    const uint64_t choice = random_below(&state, limit);
    fingerprint = fingerprint * 31 + choice + limit;
    return choice;
}

uint64_t some_extent(uint64_t largest)
{
    const uint64_t scale = (uint64_t[]){9, 5000, 30000, largest}[below(4)];
    const uint64_t value = below(ferry_min(scale, largest) + 1);
    return one_in(3) ? ferry_align_down(value, FERRY_UNIT) : value;
}

uint64_t chance_fingerprint(void)
{
    return fingerprint;
}

void broken(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "seed %" PRIu64 " broke a promise: ", first_seed);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): wrong when several files are checked */
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "\nlatest error: %s\nreplay it with: simulator 1 %" PRIu64 "\n",
            ferry_last_error()->message, first_seed);
    _exit(1);
}
