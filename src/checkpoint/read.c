/* Reading parts of tensors: a request for each file, in a group that compares the checksums. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/quote.h"
#include "engine/api/group.h"

typedef struct piece {
    const ferry_member *member;
    ferry_segment into;
} piece;

/* It lasts as long as the request. */
typedef struct reading {
    ferry_checkpoint *checkpoint;
    uint32_t *checksums;
    size_t count;
    piece pieces[]; /* By tensor, and so by file, and then by offset. */
} reading;

static int compare_pieces(const void *first, const void *second)
{
    const piece *a = first, *b = second;
    if (a->member != b->member)
        return a->member < b->member ? -1 : 1;
    return (a->into.offset > b->into.offset) - (a->into.offset < b->into.offset);
}

/* Pieces first to end are all of one tensor. Returns how many times over they hold it whole. */
static size_t check_tensor(const reading *self, size_t first, size_t end, uint32_t *found)
{
    const ferry_header_tensor *tensor = self->pieces[first].member->tensor;
    uint64_t reached = 0;
    uint32_t joined = 0;
    size_t copies = 0;
    for (size_t i = first; i < end; i++) {
        const ferry_segment *into = &self->pieces[i].into;
        uint32_t whole = self->checksums[i];
        if (into->size < tensor->size) {
            if (into->offset != reached || !into->size)
                continue;
            whole = joined = ferry_crc32_combine(joined, self->checksums[i], into->size);
            if ((reached += into->size) < tensor->size)
                continue;
        }
        if (!copies++ || whole != tensor->checksum)
            *found = whole;
    }
    return copies;
}

static int check(void *context)
{
    const reading *self = context;
    ferry_damage damage = {0};
    for (size_t first = 0, end = 0; first < self->count; first = end) {
        const ferry_member *member = self->pieces[first].member;
        while (end < self->count && self->pieces[end].member == member)
            end++;
        uint32_t found = 0;
        if (member->source->header.has_checksums && check_tensor(self, first, end, &found))
            ferry_damage_compare(&damage, member->source, member->tensor, found);
    }
    return ferry_damage_report(&damage);
}

static void release(void *context)
{
    reading *self = context;
    ferry_checkpoint_release(self->checkpoint);
    free(self);
}

static int check_part(const ferry_checkpoint *checkpoint, const ferry_tensor_part *part)
{
    ferry_tensor_info tensor = {.struct_size = sizeof tensor};
    const int rc = ferry_checkpoint_get_tensor(checkpoint, part->tensor, &tensor);
    if (rc == 0 &&
        (part->into.offset > tensor.size || part->into.size > tensor.size - part->into.offset))
        return ferry_argument_error(
            -EINVAL, tensor.path,
            "%zu bytes at offset %" PRIu64 " end past tensor %s, which has %" PRIu64,
            part->into.size, part->into.offset, ferry_quote(tensor.name).text, tensor.size);
    return rc;
}

static reading *sort_parts(ferry_checkpoint *checkpoint, const ferry_tensor_part *parts,
                           size_t count)
{
    reading *self = calloc(1, sizeof *self + count * (sizeof(piece) + sizeof(uint32_t)));
    if (!self)
        return NULL;
    checkpoint->references++;
    *self = (reading){checkpoint, (uint32_t *)(self->pieces + count), count};
    const ferry_member *members = checkpoint->members.items;
    for (size_t i = 0; i < count; i++)
        self->pieces[i] = (piece){&members[parts[i].tensor], parts[i].into};
    qsort(self->pieces, count, sizeof(piece), compare_pieces);
    return self;
}

/* segments has room for all. has_begun is set once the group has a part. */
static int submit(const reading *self, ferry_segment *segments, ferry_request *group,
                  bool *has_begun)
{
    for (size_t first = 0, end = 0; first < self->count; first = end) {
        const ferry_source *source = self->pieces[first].member->source;
        for (; end < self->count && self->pieces[end].member->source == source; end++) {
            segments[end] = self->pieces[end].into;
            segments[end].offset += self->pieces[end].member->tensor->offset;
        }
        const ferry_transfer_options options = {
            .struct_size = sizeof options,
            .checksums = source->header.has_checksums ? self->checksums + first : NULL};
        ferry_request *part;
        const int rc =
            ferry_read_many(source->file, segments + first, end - first, &options, &part);
        if (rc < 0)
            return rc;
        ferry_group_add(group, part);
        *has_begun = true;
    }
    return 0;
}

int ferry_checkpoint_read(ferry_checkpoint *checkpoint, const ferry_tensor_part *parts,
                          size_t count, ferry_request **request)
{
    if (request)
        *request = NULL;
    if (!checkpoint || !request || (count && !parts))
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL",
                                    !checkpoint ? "checkpoint"
                                    : !request  ? "request"
                                                : "parts");
    int rc = 0;
    for (size_t i = 0; i < count; i++)
        if ((rc = check_part(checkpoint, &parts[i])) < 0)
            return rc;

    ferry_request *group =
        ferry_group_create(checkpoint->engine, FERRY_READING, checkpoint->source_count, NULL);
    reading *self = group ? sort_parts(checkpoint, parts, count) : NULL;
    if (self)
        ferry_group_set_check(group, check, release, self);
    ferry_segment *segments = self ? calloc(count + 1, sizeof *segments) : NULL;
    bool has_begun = false;
    rc = segments ? submit(self, segments, group, &has_begun) : ferry_no_memory();
    free(segments);
    if (rc < 0 && !has_begun) {
        ferry_request_free(group);
        return rc;
    }
    ferry_group_start(group, rc);
    *request = group;
    return 0;
}
