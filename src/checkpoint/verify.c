/* Reading a whole checkpoint in bounded memory, for its checksums' sake. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"

enum { BUFFER_BYTES = 8 << 20, BATCHES = 3, MOST_PIECES = 4096 };

/* A run of the file, cut where tensors end. */
typedef struct batch {
    ferry_request *request;
    size_t first_tensor, count; /* Its pieces are of this tensor and those after it, in turn. */
    ferry_segment pieces[MOST_PIECES];
    uint32_t checksums[MOST_PIECES];
} batch;

typedef struct scan {
    const ferry_source *source;
    size_t next_tensor;
    uint64_t next_offset;
    uint32_t checksum; /* Of the pieces of a tensor that have arrived. */
    ferry_damage damage;
} scan;

static int start_batch(scan *self, batch *next, char *buffer)
{
    const ferry_header *header = &self->source->header;
    /* Bytes lie within a page as they do in the file, so that they need no copy. */
    const uint64_t start = ferry_align_down(self->next_offset, FERRY_UNIT),
                   limit = start + BUFFER_BYTES;
    next->first_tensor = self->next_tensor;
    next->count = 0;
    while (self->next_tensor < header->tensor_count && next->count < MOST_PIECES &&
           self->next_offset < limit) {
        const ferry_header_tensor *tensor = &header->tensors[self->next_tensor];
        const uint64_t at = self->next_offset, end = tensor->offset + tensor->size;
        self->next_offset = ferry_min(end, limit);
        next->pieces[next->count++] =
            (ferry_segment){buffer + (at - start), self->next_offset - at, at, NULL};
        self->next_tensor += self->next_offset == end;
    }
    const ferry_transfer_options options = {
        .struct_size = sizeof options, .checksums = header->has_checksums ? next->checksums : NULL};
    return ferry_read_many(self->source->file, next->pieces, next->count, &options, &next->request);
}

static int finish_batch(scan *self, batch *oldest)
{
    const int rc = ferry_request_wait(oldest->request, FERRY_FOREVER);
    ferry_request_free(oldest->request);
    oldest->request = NULL;
    for (size_t i = 0; rc == 0 && i < oldest->count; i++) {
        const ferry_header_tensor *tensor = &self->source->header.tensors[oldest->first_tensor + i];
        const ferry_segment *piece = &oldest->pieces[i];
        self->checksum =
            piece->offset == tensor->offset
                ? oldest->checksums[i]
                : ferry_crc32_combine(self->checksum, oldest->checksums[i], piece->size);
        if (piece->offset + piece->size == tensor->offset + tensor->size)
            ferry_damage_compare(&self->damage, self->source, tensor, self->checksum);
    }
    return rc;
}

static int verify_file(const ferry_source *source, batch *batches, char *buffers)
{
    const ferry_header *header = &source->header;
    scan self = {.source = source,
                 .next_offset = header->tensor_count ? header->tensors[0].offset : 0};
    ferry_sticky_error error = {0};
    for (size_t started = 0, finished = 0;;) {
        const size_t slot = started % BATCHES;
        if (!error.code && self.next_tensor < header->tensor_count && started - finished < BATCHES)
            started += !ferry_sticky_error_keep(
                &error, start_batch(&self, &batches[slot], buffers + slot * BUFFER_BYTES));
        else if (finished < started)
            ferry_sticky_error_keep(&error, finish_batch(&self, &batches[finished++ % BATCHES]));
        else
            break;
    }
    const int rc =
        error.code ? ferry_sticky_error_report(&error) : ferry_damage_report(&self.damage);
    free(error.details);
    return rc;
}

/* An index counts tied weights once, so if the sizes add up, those that are absent are tied. */
static int check_absent(const ferry_checkpoint *checkpoint)
{
    const ferry_member *members = checkpoint->members.items;
    uint64_t held = 0;
    for (size_t i = 0; i < checkpoint->members.count; i++)
        held += members[i].tensor->size;
    return checkpoint->absent_count && (!held || held != checkpoint->index.total_size)
               ? ferry_checkpoint_refuse_listing(checkpoint, checkpoint->first_absent)
               : 0;
}

int ferry_checkpoint_verify(ferry_checkpoint *checkpoint)
{
    if (!checkpoint)
        return ferry_argument_error(-EINVAL, NULL, "checkpoint is NULL");
    int rc = check_absent(checkpoint);
    if (rc < 0)
        return rc;
    void *buffers = NULL;
    batch *batches = calloc(BATCHES, sizeof *batches);
    rc = batches ? ferry_buffer_alloc((size_t)BATCHES * BUFFER_BYTES, &buffers) : ferry_no_memory();
    for (size_t i = 0; rc == 0 && i < checkpoint->source_count; i++)
        rc = verify_file(&checkpoint->sources[i], batches, buffers);
    ferry_buffer_free(buffers, (size_t)BATCHES * BUFFER_BYTES);
    free(batches);
    return rc;
}
