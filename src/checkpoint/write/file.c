#include "checkpoint/write/file.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/format.h"
#include "checkpoint/padding.h"

typedef struct plan {
    ferry_item *const *items; /* In the order of their data. */
    size_t count;
    size_t first_number;
    ferry_json_text json;
    uint64_t start; /* Of the data. On a page, so that the header is a write of its own. */
} plan;

static int lay_out(plan *layout, const ferry_destination *to)
{
    const int rc = ferry_json_of_header(to->metadata, layout->items, layout->count, &layout->json);
    if (rc < 0)
        return rc;
    const size_t used = FERRY_LENGTH_BYTES + layout->json.size + ferry_padding_size(layout->count);
    layout->start = ferry_align_up(used, FERRY_UNIT);
    if (layout->start - FERRY_LENGTH_BYTES <= FERRY_MAX_HEADER_BYTES)
        return 0;
    return ferry_argument_error(-EINVAL, to->path,
                                "the names and metadata need a header of %zu bytes, and "
                                "safetensors allows 100,000,000",
                                (size_t)layout->start - FERRY_LENGTH_BYTES);
}

static int write_header(const plan *layout, const ferry_feed *feed, ferry_file *file)
{
    char *bytes = malloc(layout->start);
    if (!bytes)
        return ferry_no_memory();
    char *header = bytes + FERRY_LENGTH_BYTES;
    const size_t size = layout->start - FERRY_LENGTH_BYTES;
    const uint64_t length = htole64(size);
    memcpy(bytes, &length, FERRY_LENGTH_BYTES);
    memset(header, ' ', size);
    memcpy(header, layout->json.text, layout->json.size);
    for (size_t i = 0; i < layout->count; i++) {
        const ferry_item *item = layout->items[i];
        const uint32_t rank = (uint32_t)(item->number - layout->first_number);
        ferry_padding_set(header, size, layout->count, i,
                          (ferry_padding_record){item->checksum, rank});
    }
    ferry_padding_finish(header, size, layout->count);

    ferry_request *request;
    int rc = ferry_write(file, bytes, layout->start, 0, &request);
    if (rc == 0)
        rc = ferry_feed_wait(feed, request, false);
    free(bytes);
    return rc;
}

static int take_checksums(const plan *layout, const ferry_destination *to, const ferry_feed *feed)
{
    ferry_file *nowhere;
    int rc =
        ferry_file_open(to->engine, to->path, FERRY_OPEN_REPLACE | FERRY_OPEN_DISCARD, &nowhere);
    if (rc == 0)
        rc = ferry_feed_write(feed, layout->items, layout->count, nowhere, 0, 0);
    ferry_file_free(nowhere);
    return rc;
}

static int fill(const plan *layout, const ferry_destination *to, const ferry_feed *feed,
                unsigned flags, ferry_file *file)
{
    int rc = ferry_file_get_save_info(file, to->info);
    if (rc == 0 && to->info->is_in_order && !(flags & FERRY_FEED_COMPARED)) {
        rc = take_checksums(layout, to, feed);
        flags |= FERRY_FEED_COMPARED;
    }
    const bool header_goes_first = flags & FERRY_FEED_COMPARED;
    if (rc == 0 && header_goes_first)
        rc = write_header(layout, feed, file);
    if (rc == 0)
        rc = ferry_feed_write(feed, layout->items, layout->count, file, layout->start, flags);
    return rc == 0 && !header_goes_first ? write_header(layout, feed, file) : rc;
}

static int publish(const ferry_destination *to, ferry_file *file)
{
    const int rc = ferry_file_close(file);
    (void)ferry_file_get_save_info(file, to->info);
    return rc;
}

int ferry_write_items(const ferry_destination *to, ferry_item *const *items, size_t count,
                      const ferry_feed *feed, unsigned feed_flags)
{
    ferry_item **sorted = (ferry_item **)calloc(count + 1, sizeof(ferry_item *));
    if (!sorted)
        return ferry_no_memory();
    for (size_t i = 0; i < count; i++)
        sorted[i] = items[i];
    ferry_items_sort(sorted, count);

    plan layout = {.items = sorted, .count = count, .first_number = count ? items[0]->number : 0};
    ferry_file *file = NULL;
    int rc = lay_out(&layout, to);
    if (rc == 0)
        rc = ferry_file_open(to->engine, to->path, FERRY_OPEN_REPLACE | to->flags, &file);
    if (rc == 0)
        rc = fill(&layout, to, feed, feed_flags, file);
    if (rc == 0)
        rc = publish(to, file);
    ferry_file_free(file);
    free(layout.json.text);
    free((void *)sorted);
    return rc;
}

int ferry_finish_items(const ferry_destination *to, ferry_item *const *items, size_t count,
                       const ferry_feed *feed, ferry_file *file, uint64_t start)
{
    plan layout = {.items = items, .count = count, .first_number = items[0]->number};
    int rc = lay_out(&layout, to);
    if (rc == 0 && layout.start > start)
        rc = 1;
    layout.start = start;
    if (rc == 0)
        rc = write_header(&layout, feed, file);
    free(layout.json.text);
    return rc == 0 ? publish(to, file) : rc;
}
