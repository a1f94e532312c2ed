/*
 * A file whose items are not known in advance. They are written as they come, after room for a
 * header. If that makes a good file it is published, and otherwise copied into one.
 */
#ifndef FERRY_CHECKPOINT_WRITE_DRAFT_H
#define FERRY_CHECKPOINT_WRITE_DRAFT_H

#include "checkpoint/write/file.h"

typedef struct ferry_draft {
    ferry_file *file; /* NULL unless it is open. */
    uint64_t end;
    bool can_be_published;
} ferry_draft;

/* The destination itself is not touched before ferry_draft_finish(). */
int ferry_draft_open(ferry_draft *draft, const ferry_destination *to);

int ferry_draft_append(ferry_draft *draft, ferry_item *const *items, size_t count,
                       const ferry_feed *feed);

/* items is all that were appended, and at least one. Only the feed's poll is used. */
int ferry_draft_finish(ferry_draft *draft, const ferry_destination *to, ferry_item *const *items,
                       size_t count, const ferry_feed *feed);

/* Ends every draft, and throws it away unless it was published. */
void ferry_draft_close(ferry_draft *draft);

#endif
