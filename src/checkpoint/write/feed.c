#include "checkpoint/write/feed.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "checkpoint/quote.h"
#include "engine/api/file.h"

enum { POLL_INTERVAL_NS = 50000000 };

/* How far the bytes have got. */
typedef struct cursor {
    size_t item;
    uint64_t within;
} cursor;

struct ferry_sink {
    const ferry_feed *feed;
    ferry_item *const *items;
    size_t count;
    ferry_file *file;
    const char *path;
    unsigned flags;
    uint64_t offset;
    cursor at;
    uint32_t checksum; /* Of the current item, so far. */
};

int ferry_feed_poll(const ferry_feed *feed, uint64_t bytes)
{
    return feed->poll ? feed->poll(feed->poll_context, bytes) : 0;
}

int ferry_feed_wait(const ferry_feed *feed, ferry_request *request, bool is_counted)
{
    int rc = ferry_feed_poll(feed, 0);
    uint64_t told = 0;
    for (bool is_running = true; rc == 0 && is_running;) {
        rc = ferry_request_wait(request, feed->poll ? POLL_INTERVAL_NS : FERRY_FOREVER);
        is_running = rc == -ETIMEDOUT;
        if (rc < 0 && !is_running)
            break;
        const uint64_t moved = is_counted ? ferry_request_bytes_moved(request) : 0;
        rc = ferry_feed_poll(feed, moved - told);
        told = moved;
    }
    if (!ferry_request_done(request)) {
        ferry_error *cause = ferry_error_save();
        ferry_request_cancel(request);
        (void)ferry_request_wait(request, FERRY_FOREVER);
        rc = ferry_error_restore(cause, rc);
        free(cause);
    }
    ferry_request_free(request);
    return rc;
}

/* Move to the next item that lacks bytes. */
static void skip_finished(const ferry_sink *sink, cursor *at)
{
    while (at->item < sink->count && at->within == sink->items[at->item]->size)
        *at = (cursor){at->item + 1, 0};
}

static int place(ferry_sink *sink, ferry_segment *segments, size_t count)
{
    cursor at = sink->at;
    for (size_t i = 0; i < count; i++) {
        segments[i].offset = sink->offset;
        if (!segments[i].size)
            continue;
        if (at.item == sink->count)
            return ferry_argument_error(-EINVAL, sink->path, "there are bytes for no tensor");
        const ferry_item *item = sink->items[at.item];
        if (segments[i].size > item->size - at.within)
            return ferry_argument_error(-EINVAL, sink->path, "tensor %s has only %" PRIu64 " bytes",
                                        ferry_quote(item->name).text, item->size);
        sink->offset += segments[i].size;
        at.within += segments[i].size;
        skip_finished(sink, &at);
    }
    return 0;
}

static int account_for(ferry_sink *sink, size_t size, uint32_t checksum)
{
    ferry_item *item = sink->items[sink->at.item];
    sink->checksum =
        sink->at.within ? ferry_crc32_combine(sink->checksum, checksum, size) : checksum;
    sink->at.within += size;
    if (sink->at.within < item->size)
        return 0;
    if ((sink->flags & FERRY_FEED_COMPARED) && item->checksum != sink->checksum)
        return ferry_argument_error(-EAGAIN, sink->path,
                                    "tensor %s changed while it was being saved",
                                    ferry_quote(item->name).text);
    item->checksum = sink->checksum;
    skip_finished(sink, &sink->at);
    return 0;
}

int ferry_sink_put(ferry_sink *sink, ferry_segment *segments, size_t count)
{
    int rc = place(sink, segments, count);
    if (rc < 0 || count == 0)
        return rc;
    const ferry_transfer_options options = {.struct_size = sizeof options,
                                            .checksums = calloc(count, sizeof(uint32_t))};
    if (!options.checksums)
        return ferry_no_memory();
    ferry_request *request;
    rc = ferry_write_many(sink->file, segments, count, &options, &request);
    if (rc == 0)
        rc = ferry_feed_wait(sink->feed, request, sink->flags & FERRY_FEED_COUNTED);
    for (size_t i = 0; rc == 0 && i < count; i++)
        if (segments[i].size)
            rc = account_for(sink, segments[i].size, options.checksums[i]);
    free(options.checksums);
    return rc;
}

int ferry_feed_write(const ferry_feed *feed, ferry_item *const *items, size_t count,
                     ferry_file *file, uint64_t offset, unsigned flags)
{
    ferry_sink sink = {.feed = feed,
                       .items = items,
                       .count = count,
                       .file = file,
                       .path = ferry_file_get_facts(file).path,
                       .flags = flags,
                       .offset = offset};
    skip_finished(&sink, &sink.at);
    const int rc = count ? feed->produce(feed->context, items, count, &sink) : 0;
    if (rc < 0 || sink.at.item == count)
        return rc;
    const ferry_item *item = items[sink.at.item];
    return ferry_argument_error(-EINVAL, sink.path,
                                "tensor %s got %" PRIu64 " of %" PRIu64 " bytes",
                                ferry_quote(item->name).text, sink.at.within, item->size);
}
