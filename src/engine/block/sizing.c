#include "engine/block/sizing.h"

#include <inttypes.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/block/claim.h"
#include "engine/queue/order.h"
#include "os/descriptor.h"

#define MOST_SPARE_ROOM FERRY_GIB

int ferry_sizing_require(const ferry_request *request, uint64_t end)
{
    const ferry_file *file = request->file;
    uint64_t size = file->known_size;
    if (!file->is_private || ferry_request_writes(request)) {
        int rc = ferry_fd_size(file->fd, file->path, &size);
        if (rc == 0 && size < end)
            rc = ferry_fd_fresh_size(file->fd, file->path, &size);
        if (rc < 0)
            return rc;
    }
    if (size >= end)
        return 0;
    return FERRY_RECORD(FERRY_ERROR_END_OF_FILE, -ENODATA, file->path, size, false,
                        "the file has %" PRIu64 " bytes, but reading %" PRIu64
                        " from offset %" PRIu64 " needs %" PRIu64,
                        size, request->bytes, request->begin, request->end);
}

static int grow_for(ferry_file *file, uint64_t size, ferry_demand demand)
{
    const uint64_t end =
        file->is_private ? ferry_align_up(demand.end, file->geometry.alignment) : demand.end;
    /* A hole much larger than the data stays a hole. */
    const uint64_t start = ferry_max(ferry_max(size, demand.begin),
                                     demand.end - ferry_min(demand.end, 2 * demand.bytes));
    int rc = ferry_fd_grow(file->fd, file->path, size, start, end);
    if (rc == 0)
        file->allocated = end;
    const char *advice = ferry_replacement_advice(&file->replacement, rc);
    if (*advice)
        return ferry_errno_error_at(rc, file->path, start,
                                    "cannot grow from %" PRIu64 " to %" PRIu64 " bytes%s", size,
                                    end, advice);
    return rc;
}

/* Growing waits for all I/O on the file to drain, so grow for every write that is known of. */
static int grow(const ferry_request *request, uint64_t size)
{
    ferry_file *file = request->file;
    pthread_mutex_lock(&file->engine->lock);
    ferry_demand all = ferry_order_write_demand(file);
    pthread_mutex_unlock(&file->engine->lock);
    if (file->is_private && all.end) {
        /* It is cut to size at the end, so it can have room for writes yet to come. */
        const uint64_t spare = ferry_min(file->known_size, MOST_SPARE_ROOM);
        all.end += spare;
        all.bytes += spare;
    }
    if (all.end > request->end && grow_for(file, size, all) == 0)
        return 0;
    return grow_for(file, size, (ferry_demand){request->begin, request->end, request->bytes});
}

/* When a direct write past the end fails, FUSE cuts the file to the size that this host knows. */
static int learn_size(const ferry_request *request)
{
    const ferry_file *file = request->file;
    if (!file->geometry.writes_exactly || request->end <= file->known_size)
        return 1;
    uint64_t size;
    const int rc = ferry_fd_fresh_size(file->fd, file->path, &size);
    return rc < 0 ? rc : 1;
}

int ferry_sizing_run(ferry_job *job)
{
    const ferry_request *request = job->request;
    ferry_file *file = request->file;
    if (!ferry_request_writes(request)) {
        int rc = ferry_sizing_require(request, request->end);
        return rc < 0 ? rc : 1;
    }
    if (file->is_in_order)
        return 1;
    /* With no lock on the size, setting it could cut off another writer's bytes. */
    if (!file->is_private && !file->has_locks)
        return learn_size(request);

    int rc = ferry_claim_size_if_short(job, request->end);
    if (rc <= 0 || !job->size.is_held)
        return rc;
    rc = ferry_claim_release(file, &job->size, grow(request, job->true_size));
    return rc < 0 ? rc : 1;
}
