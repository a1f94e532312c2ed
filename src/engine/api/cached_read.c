#include "engine/api/cached_read.h"

#include <sys/uio.h>

#include "base/arithmetic.h"
#include "engine/block/payload.h"
#include "engine/queue/schedule.h"
#include "os/page_cache.h"

#define LARGEST_CACHED_READ (2 * FERRY_MIB)

static bool is_simple(const ferry_request *request)
{
    return request->phase == FERRY_MOVING && request->intent == FERRY_READING &&
           request->file->prefers_cache && !request->validates && request->span_count == 1 &&
           request->spans->region->kind == FERRY_MEMORY_HOST &&
           request->bytes <= LARGEST_CACHED_READ;
}

static bool read_cached(ferry_file *file, const ferry_span *span)
{
    const int fd = ferry_file_cached_fd(file);
    const struct iovec into = {ferry_span_address(span, span->begin), span->end - span->begin};
    return fd >= 0 &&
           preadv2(fd, &into, 1, (off_t)span->begin, RWF_NOWAIT) == (ssize_t)into.iov_len;
}

void ferry_cached_read_try(ferry_request *request, ferry_link *finished)
{
    if (!is_simple(request))
        return;
    ferry_job job;
    ferry_schedule_take_whole(request, &job);
    pthread_mutex_unlock(&request->engine->lock);
    ferry_file *file = request->file;
    const bool is_held =
        ferry_page_cache_holds(file->fd, file->is_owner, request->begin, request->end);
    /* Whatever went wrong, a worker will meet it again, and report it. */
    job.is_cached =
        is_held && read_cached(file, request->spans) && ferry_payload_deliver(&job) == 0;
    pthread_mutex_lock(&request->engine->lock);
    request->missed_cache = !is_held;
    if (job.is_cached)
        ferry_schedule_return(&job, finished);
    else
        ferry_schedule_put_back(request, finished);
}
