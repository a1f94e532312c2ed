#include "checkpoint/write/draft.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/api/file.h"
#include "os/descriptor.h"
#include "os/temporary.h"

#define HEADER_ROOM FERRY_MIB
/* A smaller file is quickly copied, and that much padding would be a large part of it. */
#define SMALLEST_PUBLISHED (64 * FERRY_MIB)
#define COPIED_AT_ONCE (32 * FERRY_MIB)
enum { PIECES_AT_ONCE = 1024 };

static int open_elsewhere(ferry_draft *draft, const ferry_destination *to)
{
    ferry_draft_close(draft);
    draft->can_be_published = false;
    const char *given = secure_getenv("TMPDIR"), *place = given && *given ? given : "/var/tmp";
    const int rc = ferry_file_open_unnamed(to->engine, place, &draft->file);
    return rc == 0 ? 0
                   : ferry_errno_error(rc, to->path,
                                       "its tensors must wait elsewhere until all are known, but "
                                       "%s takes no file (set TMPDIR)",
                                       place);
}

/* So that a path that can't be written at all is refused now, and not after all the data. */
static bool is_writable(const char *path)
{
    const int parent = ferry_open_parent(path, path);
    const bool takes_files = parent >= 0 && faccessat(parent, ".", W_OK, AT_EACCESS) == 0;
    if (parent >= 0)
        close(parent);
    return takes_files || faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0;
}

int ferry_draft_open(ferry_draft *draft, const ferry_destination *to)
{
    struct stat old;
    const bool exists = stat(to->path, &old) == 0;
    /* An empty file may be one that its maker has open, and will read. */
    *draft = (ferry_draft){.end = HEADER_ROOM,
                           .can_be_published =
                               !(to->flags & FERRY_OPEN_IN_PLACE) && !(exists && old.st_size == 0)};
    const unsigned flags = (to->flags & ~(unsigned)FERRY_OPEN_IN_PLACE) | FERRY_OPEN_ATOMIC;
    int rc = ferry_file_open(to->engine, to->path, FERRY_OPEN_REPLACE | flags, &draft->file);
    if (rc < 0) {
        const bool may_go_in_place = !(to->flags & FERRY_OPEN_ATOMIC) && ferry_is_refusal(rc) &&
                                     (!exists || S_ISREG(old.st_mode));
        if (!may_go_in_place)
            return rc;
        return is_writable(to->path) ? open_elsewhere(draft, to)
                                     : ferry_errno_error(rc, to->path, "cannot be written");
    }
    if (!(to->flags & FERRY_OPEN_ATOMIC))
        ferry_file_allow_copying(draft->file);
    ferry_save_info info = {.struct_size = sizeof info};
    rc = ferry_file_get_save_info(draft->file, &info);
    return rc == 0 && info.is_in_order ? open_elsewhere(draft, to) : rc;
}

int ferry_draft_append(ferry_draft *draft, ferry_item *const *items, size_t count,
                       const ferry_feed *feed)
{
    const uint64_t start = draft->end;
    for (size_t i = 0; i < count; i++) {
        ferry_item *item = items[i];
        /* The format has no gaps to align a tensor with, and loaders that map it need that. */
        if (item->size && draft->end % ferry_max(1, item->dtype->bits / 8))
            draft->can_be_published = false;
        item->draft_offset = draft->end;
        draft->end += item->size;
    }
    return ferry_feed_write(feed, items, count, draft->file, start, FERRY_FEED_COUNTED);
}

typedef struct copier {
    ferry_feed feed;
    ferry_file *from;
    char *buffer;
    size_t used, count;
    ferry_segment pieces[PIECES_AT_ONCE];
} copier;

static int pass_on(copier *self, ferry_sink *sink)
{
    ferry_request *request;
    int rc = ferry_read_many(self->from, self->pieces, self->count, NULL, &request);
    if (rc == 0)
        rc = ferry_feed_wait(&self->feed, request, false);
    if (rc == 0)
        rc = ferry_sink_put(sink, self->pieces, self->count);
    self->used = self->count = 0;
    return rc;
}

static int read_back(void *context, ferry_item *const *items, size_t count, ferry_sink *sink)
{
    copier *self = context;
    int rc = 0;
    for (size_t i = 0; i < count; i++)
        for (uint64_t done = 0, size; rc == 0 && done < items[i]->size; done += size) {
            size = ferry_min(items[i]->size - done, COPIED_AT_ONCE - self->used);
            self->pieces[self->count++] = (ferry_segment){self->buffer + self->used, size,
                                                          items[i]->draft_offset + done, NULL};
            self->used += size;
            if (self->used == COPIED_AT_ONCE || self->count == PIECES_AT_ONCE)
                rc = pass_on(self, sink);
        }
    return rc == 0 && self->count ? pass_on(self, sink) : rc;
}

static int copy(const ferry_draft *draft, const ferry_destination *to, ferry_item *const *items,
                size_t count, const ferry_feed *feed)
{
    copier *self = calloc(1, sizeof *self);
    if (!self)
        return ferry_no_memory();
    self->feed = (ferry_feed){self, read_back, feed->poll, feed->poll_context};
    self->from = draft->file;
    int rc = ferry_buffer_alloc(COPIED_AT_ONCE, (void **)&self->buffer);
    if (rc == 0)
        rc = ferry_write_items(to, items, count, &self->feed, FERRY_FEED_COMPARED);
    ferry_buffer_free(self->buffer, COPIED_AT_ONCE);
    free(self);
    if (rc == -EAGAIN && ferry_last_error()->kind == FERRY_ERROR_ARGUMENT)
        return ferry_system_error(-EIO, to->path, "a tensor was damaged while it waited on disk");
    return rc;
}

int ferry_draft_finish(ferry_draft *draft, const ferry_destination *to, ferry_item *const *items,
                       size_t count, const ferry_feed *feed)
{
    int rc = 1;
    if (draft->can_be_published && draft->end >= SMALLEST_PUBLISHED)
        rc = ferry_finish_items(to, items, count, feed, draft->file, HEADER_ROOM);
    return rc == 1 ? copy(draft, to, items, count, feed) : rc;
}

void ferry_draft_close(ferry_draft *draft)
{
    ferry_file_free(draft->file);
    draft->file = NULL;
}
