#include "engine/api/cached_read.h"

#include <errno.h>
#include <sys/uio.h>

#include "base/arithmetic.h"
#include "engine/block/payload.h"
#include "engine/queue/schedule.h"
#include "os/page_cache.h"

enum { MOST_SPANS = 64 };

static bool is_simple(const ferry_request *request)
{
    const ferry_file *file = request->file;
    const size_t most_spans = file->caches_small_reads ? MOST_SPANS : 1;
    bool simple = request->phase == FERRY_MOVING && request->intent == FERRY_READING &&
                  (file->prefers_cache || file->caches_small_reads) && !request->validates &&
                  request->span_count && request->span_count <= most_spans &&
                  request->bytes <= FERRY_SMALL_READ;
    for (size_t i = 0; simple && i < request->span_count; i++)
        simple = request->spans[i].region->kind == FERRY_MEMORY_HOST;
    return simple;
}

static bool read_span(ferry_file *file, int fd, const ferry_span *span, bool is_held)
{
    const struct iovec into = {ferry_span_address(span, span->begin), span->end - span->begin};
    ssize_t count = preadv2(fd, &into, 1, (off_t)span->begin, RWF_NOWAIT);
    /* An overlay can't promise not to wait, but has no cause to for pages that are there. */
    if (count < 0 && errno == EOPNOTSUPP && file->cache.is_local &&
        (is_held || ferry_page_cache_holds(&file->cache, file->fd, span->begin, span->end)))
        count = preadv2(fd, &into, 1, (off_t)span->begin, 0);
    return count == (ssize_t)into.iov_len;
}

/* Whatever goes wrong, a worker will meet it again, and report it. */
static bool read_all(ferry_request *request, bool is_held)
{
    ferry_file *file = request->file;
    const int fd = file->is_direct ? ferry_file_cached_fd(file) : file->fd;
    bool is_whole = fd >= 0;
    for (size_t i = 0; is_whole && i < request->span_count; i++)
        is_whole = read_span(file, fd, &request->spans[i], is_held);
    return is_whole;
}

void ferry_cached_read_try(ferry_request *request, ferry_link *finished)
{
    if (!is_simple(request))
        return;
    ferry_job job;
    ferry_schedule_take_whole(request, &job);
    pthread_mutex_unlock(&request->engine->lock);
    ferry_file *file = request->file;
    const bool must_ask = !file->caches_small_reads;
    const bool is_miss =
        must_ask && !ferry_page_cache_holds(&file->cache, file->fd, request->begin, request->end);
    job.is_cached = !is_miss && read_all(request, must_ask) && ferry_payload_deliver(&job) == 0;
    pthread_mutex_lock(&request->engine->lock);
    request->missed_cache = is_miss;
    if (job.is_cached)
        ferry_schedule_return(&job, finished);
    else
        ferry_schedule_put_back(request, finished);
}
