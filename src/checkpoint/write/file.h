/* One safetensors file. Its items come in the order added, and have consecutive numbers. */
#ifndef FERRY_CHECKPOINT_WRITE_FILE_H
#define FERRY_CHECKPOINT_WRITE_FILE_H

#include "checkpoint/write/feed.h"
#include "checkpoint/write/json.h"

typedef struct ferry_destination {
    ferry_engine *engine;
    const char *path;
    unsigned flags; /* Those that go with FERRY_OPEN_REPLACE. */
    ferry_json_text metadata;
    ferry_save_info *info; /* Set when the file is opened, and again when it is closed. */
} ferry_destination;

/* Write and publish a file whose items are all known. feed_flags is as for ferry_feed_write(). */
int ferry_write_items(const ferry_destination *to, ferry_item *const *items, size_t count,
                      const ferry_feed *feed, unsigned feed_flags);

/*
 * Write the header of a file whose data is there already, in this order and from start on, and
 * publish it. Returns 1, with nothing done, if the header does not fit.
 */
int ferry_finish_items(const ferry_destination *to, ferry_item *const *items, size_t count,
                       const ferry_feed *feed, ferry_file *file, uint64_t start);

#endif
