/* A checkpoint writer: which tensors go in which file, and a memory of the first failure. */
#include "checkpoint/write/writer.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sized.h"
#include "checkpoint/quote.h"
#include "checkpoint/write/draft.h"
#include "checkpoint/write/shards.h"

struct ferry_checkpoint_writer {
    ferry_destination whole;
    ferry_destination current; /* The file or shard that is being written; no path if none is. */
    uint64_t max_shard_size;
    ferry_shards *folder;
    ferry_draft draft;

    ferry_items items;
    size_t first;   /* The current file's first item. */
    size_t written; /* How many items have been fed. */
    uint64_t current_bytes;

    pid_t opener;
    atomic_bool is_busy;
    bool is_published;
    ferry_sticky_error failure;
    ferry_save_info info;
    char *path;
};

/* ---- Files ---- */

static int begin_file(ferry_checkpoint_writer *writer)
{
    if (writer->current.path)
        return 0;
    if (!writer->max_shard_size) {
        writer->current = writer->whole;
        return 0;
    }
    if (!writer->folder) {
        writer->folder = malloc(sizeof *writer->folder);
        const int rc =
            writer->folder ? ferry_shards_open(writer->folder, &writer->whole) : ferry_no_memory();
        if (rc < 0)
            return rc;
    }
    return ferry_shards_add(writer->folder, &writer->current);
}

/* Take the unwritten items that the current file has room for. Returns where they end. */
static size_t take_items(ferry_checkpoint_writer *writer)
{
    size_t end = writer->written;
    for (; end < writer->items.count; end++) {
        ferry_item *item = writer->items.all[end];
        if (writer->folder && writer->current_bytes && item->size &&
            writer->current_bytes + item->size > writer->max_shard_size)
            break;
        item->shard = writer->folder ? writer->folder->count - 1 : 0;
        writer->current_bytes += item->size;
    }
    return end;
}

static int write_up_to(ferry_checkpoint_writer *writer, size_t end, bool ends_file,
                       const ferry_feed *feed)
{
    ferry_item *const *items = end ? writer->items.all + writer->first : NULL;
    const size_t count = end - writer->first, drafted = writer->written - writer->first;
    const ferry_destination *to = &writer->current;
    if (ends_file && !drafted) {
        ferry_draft_close(&writer->draft);
        return ferry_write_items(to, items, count, feed, FERRY_FEED_COUNTED);
    }
    int rc = writer->draft.file ? 0 : ferry_draft_open(&writer->draft, to);
    if (rc == 0 && count > drafted)
        rc = ferry_draft_append(&writer->draft, items + drafted, count - drafted, feed);
    return rc == 0 && ends_file ? ferry_draft_finish(&writer->draft, to, items, count, feed) : rc;
}

static int write_declared(ferry_checkpoint_writer *writer, const ferry_feed *feed, bool is_last)
{
    do {
        int rc = begin_file(writer);
        if (rc < 0)
            return rc;
        const size_t end = take_items(writer);
        const bool ends_file = is_last || end < writer->items.count;
        rc = write_up_to(writer, end, ends_file, feed);
        if (rc < 0)
            return rc;
        writer->written = end;
        if (ends_file) {
            ferry_draft_close(&writer->draft);
            writer->current.path = NULL;
            writer->first = end;
            writer->current_bytes = 0;
        }
    } while (writer->written < writer->items.count);
    return is_last && writer->folder ? ferry_shards_commit(writer->folder, &writer->items, feed)
                                     : 0;
}

static void release_files(ferry_checkpoint_writer *writer)
{
    ferry_draft_close(&writer->draft);
    if (writer->folder)
        ferry_shards_close(writer->folder, writer->opener == getpid());
    free(writer->folder);
    writer->folder = NULL;
}

static int feed_in_turn(ferry_checkpoint_writer *writer, const ferry_feed *feed, bool is_last)
{
    const int rc = ferry_sticky_error_keep(&writer->failure, write_declared(writer, feed, is_last));
    if (rc < 0 || is_last)
        release_files(writer);
    writer->is_published = rc == 0 && is_last;
    return ferry_sticky_error_report(&writer->failure);
}

/* ---- One call at a time ---- */

static int enter(ferry_checkpoint_writer *writer)
{
    if (!writer)
        return ferry_argument_error(-EINVAL, NULL, "writer is NULL");
    if (writer->opener != getpid())
        return ferry_argument_error(-EBADF, writer->path, "the writer was opened before fork");
    if (atomic_exchange(&writer->is_busy, true))
        return ferry_argument_error(-EBUSY, writer->path, "the writer is in another call");
    const int rc = writer->is_published
                       ? ferry_argument_error(-EBADF, writer->path, "the writer is closed")
                       : ferry_sticky_error_report(&writer->failure);
    writer->is_busy = rc == 0;
    return rc;
}

static int leave(ferry_checkpoint_writer *writer, int rc)
{
    writer->is_busy = false;
    return rc;
}

int ferry_checkpoint_writer_declare(ferry_checkpoint_writer *writer, const ferry_tensor *tensors,
                                    size_t count)
{
    const int rc = enter(writer);
    return rc < 0 ? rc
                  : leave(writer, ferry_items_add(&writer->items, tensors, count, writer->path));
}

int ferry_checkpoint_writer_feed(ferry_checkpoint_writer *writer, const ferry_feed *feed,
                                 bool is_last)
{
    const int rc = enter(writer);
    return rc < 0 ? rc : leave(writer, feed_in_turn(writer, feed, is_last));
}

/* ---- Opening and freeing ---- */

static int resolve_options(const ferry_checkpoint_write_options *given, const char *path,
                           ferry_checkpoint_write_options *options)
{
    const int rc =
        ferry_sized_import(options, sizeof *options, given, "ferry_checkpoint_write_options");
    const unsigned allowed =
        FERRY_OPEN_NOT_DURABLE | (options->max_shard_size ? 0 : FERRY_OPEN_FOLLOW) |
        (options->flags & FERRY_OPEN_ATOMIC ? FERRY_OPEN_ATOMIC : FERRY_OPEN_IN_PLACE);
    if (rc == 0 && ((options->flags & ~allowed) || options->reserved))
        return ferry_argument_error(
            -EINVAL, path, "the flags 0x%x make no sense, or reserved is set", options->flags);
    return rc;
}

/* Files are opened later, and the program may change its directory before then. */
static int keep_path(ferry_checkpoint_writer *writer, const char *path, bool makes_absolute)
{
    char directory[PATH_MAX] = "";
    if (makes_absolute && *path && *path != '/' && !getcwd(directory, sizeof directory))
        return ferry_errno_error(-errno, path, "cannot find the current directory");
    const size_t size = strlen(directory) + strlen(path) + 2;
    writer->whole.path = writer->path = malloc(size);
    if (!writer->path)
        return ferry_no_memory();
    (void)snprintf(writer->path, size, "%s%s%s", directory, *directory ? "/" : "", path);
    return 0;
}

static int create(ferry_engine *engine, const char *path,
                  const ferry_checkpoint_write_options *given, bool starts_draft,
                  ferry_checkpoint_writer **out)
{
    if (out)
        *out = NULL;
    if (!path || !out)
        return ferry_argument_error(-EINVAL, path, "%s is NULL", path ? "writer" : "path");
    ferry_checkpoint_write_options options;
    int rc = resolve_options(given, path, &options);
    if (rc < 0)
        return rc;
    ferry_checkpoint_writer *writer = calloc(1, sizeof *writer);
    if (!writer)
        return ferry_no_memory();
    writer->whole =
        (ferry_destination){.engine = engine, .flags = options.flags, .info = &writer->info};
    writer->max_shard_size = options.max_shard_size;
    writer->opener = getpid();
    writer->info.struct_size = sizeof writer->info;
    rc = keep_path(writer, path, starts_draft || options.max_shard_size);
    if (rc == 0)
        rc = ferry_json_of_metadata(options.metadata, options.metadata_count, path,
                                    &writer->whole.metadata);
    if (rc == 0 && starts_draft)
        rc = write_declared(writer, NULL, false);
    if (rc < 0)
        ferry_checkpoint_writer_free(writer);
    else
        *out = writer;
    return rc;
}

int ferry_checkpoint_writer_create(ferry_engine *engine, const char *path,
                                   const ferry_checkpoint_write_options *options,
                                   ferry_checkpoint_writer **writer)
{
    return create(engine, path, options, false, writer);
}

int ferry_checkpoint_writer_open(ferry_engine *engine, const char *path,
                                 const ferry_checkpoint_write_options *options,
                                 ferry_checkpoint_writer **writer)
{
    return create(engine, path, options, true, writer);
}

int ferry_checkpoint_writer_get_save_info(const ferry_checkpoint_writer *writer,
                                          ferry_save_info *info)
{
    if (!writer)
        return ferry_argument_error(-EINVAL, NULL, "writer is NULL");
    return ferry_sized_export(info, &writer->info, sizeof writer->info, "ferry_save_info");
}

void ferry_checkpoint_writer_free(ferry_checkpoint_writer *writer)
{
    if (!writer)
        return;
    release_files(writer);
    ferry_items_free(&writer->items);
    free(writer->whole.metadata.text);
    free(writer->failure.details);
    free(writer->path);
    free(writer);
}

/* ---- Tensors that are whole in memory ---- */

typedef struct in_memory {
    const ferry_tensor *tensors;
    size_t first_number;
} in_memory;

static int put_whole(void *context, ferry_item *const *items, size_t count, ferry_sink *sink)
{
    const in_memory *source = context;
    ferry_segment *segments = calloc(count, sizeof *segments);
    if (!segments)
        return ferry_no_memory();
    for (size_t i = 0; i < count; i++) {
        const ferry_tensor *tensor = &source->tensors[items[i]->number - source->first_number];
        segments[i] = (ferry_segment){(void *)tensor->data, items[i]->size, 0, tensor->layout};
    }
    const int rc = ferry_sink_put(sink, segments, count);
    free(segments);
    return rc;
}

static int add_in_turn(ferry_checkpoint_writer *writer, const ferry_tensor *tensors, size_t count,
                       bool is_last)
{
    if (count && !tensors)
        return ferry_argument_error(-EINVAL, writer->path, "tensors is NULL");
    in_memory source = {tensors, writer->items.count};
    int rc = ferry_items_add(&writer->items, tensors, count, writer->path);
    for (size_t i = 0; rc == 0 && i < count; i++) {
        const ferry_item *item = writer->items.all[source.first_number + i];
        if (item->size && !tensors[i].data) /* Now, since opening may empty the old file. */
            rc = ferry_argument_error(-EINVAL, writer->path, "the data of tensor %s is NULL",
                                      ferry_quote(item->name).text);
    }
    if (rc == 0)
        return feed_in_turn(writer, &(ferry_feed){.context = &source, .produce = put_whole},
                            is_last);
    ferry_items_shorten(&writer->items, source.first_number);
    return rc;
}

static int add(ferry_checkpoint_writer *writer, const ferry_tensor *tensors, size_t count,
               bool is_last)
{
    const int rc = enter(writer);
    return rc < 0 ? rc : leave(writer, add_in_turn(writer, tensors, count, is_last));
}

int ferry_checkpoint_writer_add(ferry_checkpoint_writer *writer, const ferry_tensor *tensors,
                                size_t count)
{
    return add(writer, tensors, count, false);
}

int ferry_checkpoint_writer_close(ferry_checkpoint_writer *writer)
{
    return add(writer, NULL, 0, true);
}

int ferry_checkpoint_write(ferry_engine *engine, const char *path, const ferry_tensor *tensors,
                           size_t count, const ferry_checkpoint_write_options *options)
{
    ferry_checkpoint_writer *writer;
    int rc = ferry_checkpoint_writer_create(engine, path, options, &writer);
    if (rc == 0)
        rc = add(writer, tensors, count, true);
    ferry_checkpoint_writer_free(writer);
    return rc;
}
