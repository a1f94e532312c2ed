#include <stdatomic.h>
#include <tensorferry.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "memory/copy.h"
#include "os/parallel.h"
#include "os/process.h"

#define STEP FERRY_MIB
#define WORTH_A_THREAD (8 * FERRY_MIB)
enum { MOST_THREADS = 8 }; /* More would only queue for the memory's bandwidth. */

/* Positions count bytes as if the ranges lay end to end. */
typedef struct {
    const ferry_copy_range *ranges;
    uint64_t total;
    _Atomic uint64_t claimed;
} shared_copy;

/* One task a thread, since finding the range for a step goes on from the step before. */
static void copy_steps(void *argument, size_t index)
{
    (void)index;
    shared_copy *copy = argument;
    const ferry_copy_range *range = copy->ranges;
    uint64_t range_start = 0;
    for (uint64_t at; (at = atomic_fetch_add(&copy->claimed, STEP)) < copy->total;) {
        for (const uint64_t end = ferry_min(at + STEP, copy->total); at < end;) {
            for (; range_start + range->size <= at; range++)
                range_start += range->size;
            const uint64_t skipped = at - range_start;
            const uint64_t size = ferry_min(range->size - skipped, end - at);
            ferry_copy((char *)range->into + skipped, (const char *)range->source + skipped, size,
                       copy->total);
            at += size;
        }
    }
}

int ferry_copy_many(const ferry_copy_range *ranges, size_t count)
{
    if (count && !ranges)
        return ferry_argument_error(-EINVAL, NULL, "ranges is NULL");
    shared_copy copy = {.ranges = ranges};
    for (size_t i = 0; i < count; i++) {
        if (ranges[i].size && !(ranges[i].into && ranges[i].source))
            return ferry_argument_error(-EINVAL, NULL, "range %zu has a NULL address", i);
        if (ranges[i].size > FERRY_MAX_OFFSET - copy.total)
            return ferry_argument_error(-EINVAL, NULL, "the ranges add up to more than 2^62 bytes");
        copy.total += ranges[i].size;
    }

    const uint64_t wanted = ferry_min(MOST_THREADS, copy.total / WORTH_A_THREAD);
    const unsigned threads = wanted > 1 ? ferry_min(wanted, ferry_processor_count()) : 1;
    ferry_parallel parallel;
    ferry_parallel_init(&parallel, "ferry-copy", threads);
    ferry_parallel_for(&parallel, copy_steps, &copy, threads);
    ferry_parallel_destroy(&parallel);
    return 0;
}
