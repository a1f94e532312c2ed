#include "workload.h"

enum { ALIGNED_BYTES = 4096 };

const char *operation_name(operation which)
{
    return which == OPERATION_READ ? "read" : "write";
}

uint64_t workload_share(const workload *work, size_t directory)
{
    /* Whole blocks where each can have one, so that splitting adds no unaligned edges. */
    size_t count = work->directory_count;
    uint64_t unit = work->size_bytes / count >= ALIGNED_BYTES ? ALIGNED_BYTES : 1;
    uint64_t units = work->size_bytes / unit;
    uint64_t share = (units / count + (directory < units % count)) * unit;
    return directory == count - 1 ? share + work->size_bytes % unit : share;
}

size_t workload_lanes(const workload *work)
{
    return work->processes * work->directory_count;
}
