/* Where a writer gets its tensors' bytes, and how they reach a file. */
#ifndef FERRY_CHECKPOINT_WRITE_FEED_H
#define FERRY_CHECKPOINT_WRITE_FEED_H

#include "checkpoint/write/item.h"

typedef struct ferry_sink ferry_sink;

/* Both run on the calling thread. A negative errno from one, which it has recorded, ends all. */
typedef struct ferry_feed {
    void *context;
    /* Give ferry_sink_put() all the bytes of these items, in order. It may be asked twice. */
    int (*produce)(void *context, ferry_item *const *items, size_t count, ferry_sink *sink);
    /* May be NULL. Called about every 50 ms, with the bytes saved since the last call. */
    int (*poll)(void *context, uint64_t bytes);
    void *poll_context;
} ferry_feed;

/* Write the next bytes, and wait. No segment may span two items. Their offsets are overwritten. */
int ferry_sink_put(ferry_sink *sink, ferry_segment *segments, size_t count);

enum {
    FERRY_FEED_COUNTED = 1 << 0, /* The bytes are progress. */
    FERRY_FEED_COMPARED = 1 << 1 /* The items have their checksums: -EAGAIN if one differs now. */
};

/* Write the items one after another from offset on, and note their checksums. */
int ferry_feed_write(const ferry_feed *feed, ferry_item *const *items, size_t count,
                     ferry_file *file, uint64_t offset, unsigned flags);

int ferry_feed_poll(const ferry_feed *feed, uint64_t bytes);

/* Wait while polling. It takes over the request, which has ended on return. */
int ferry_feed_wait(const ferry_feed *feed, ferry_request *request, bool is_counted);

#endif
