#include "engine/payload.h"

#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/process.h"

static char *staged(const ferry_job *job, uint64_t offset)
{
    return job->staging + (offset - job->block.offset);
}

static void gather(const ferry_span *piece, char *packed)
{
    const ferry_region *region = piece->region;
    if (region->strided)
        ferry_strided_gather(region->strided, region->data, piece->begin - region->begin, packed,
                             piece->end - piece->begin);
    else
        memcpy(packed, ferry_span_address(piece, piece->begin), piece->end - piece->begin);
}

static void scatter(const ferry_span *piece, char *packed)
{
    const ferry_region *region = piece->region;
    if (region->strided)
        ferry_strided_scatter(region->strided, region->data, piece->begin - region->begin, packed,
                              piece->end - piece->begin);
    else
        memcpy(ferry_span_address(piece, piece->begin), packed, piece->end - piece->begin);
}

void ferry_payload_load(ferry_job *job)
{
    if (!job->staging)
        return;
    const ferry_block *block = &job->block;
    /* An edge keeps what was read, up to the end of the file. Nothing stale may reach the disk. */
    uint64_t filled = block->route == FERRY_EDGE ? job->needed_end : block->offset;
    for (size_t i = 0; i < block->span_count; i++) {
        ferry_span piece = ferry_block_piece(block, i);
        if (piece.begin > filled)
            memset(staged(job, filled), 0, piece.begin - filled);
        gather(&piece, staged(job, piece.begin));
        filled = ferry_max(filled, piece.end);
    }
    memset(staged(job, filled), 0, block->offset + block->length - filled);
}

int ferry_payload_deliver(ferry_job *job)
{
    uintptr_t checked_page = 0;
    for (size_t i = 0; job->staging && i < job->block.span_count; i++) {
        ferry_span piece = ferry_block_piece(&job->block, i);
        /* A tensor over a read-only mapping looks like any other, and would crash the copy. */
        char *first =
            piece.region->strided ? piece.region->data : ferry_span_address(&piece, piece.begin);
        uintptr_t page = (uintptr_t)first | (FERRY_UNIT - 1);
        if (page != checked_page && !ferry_address_is_writable(first))
            return ferry_fail_at(-EFAULT, job->request->file->path, piece.begin,
                                 "cannot read into memory that is not writable");
        checked_page = page;
        scatter(&piece, staged(job, piece.begin));
    }
    return 0;
}

/* The offset of the first difference, or the piece's end. */
static uint64_t first_difference(const ferry_job *job, ferry_span piece)
{
    char expected[32 * FERRY_KIB];
    for (uint64_t at = piece.begin; at < piece.end; at += sizeof expected) {
        ferry_span part = {at, ferry_min(piece.end, at + sizeof expected), piece.region};
        const char *found = staged(job, at);
        gather(&part, expected);
        if (memcmp(expected, found, part.end - at) != 0)
            for (uint64_t i = 0; i < part.end - at; i++)
                if (expected[i] != found[i])
                    return at + i;
    }
    return piece.end;
}

int ferry_payload_compare(const ferry_job *job)
{
    for (size_t i = 0; i < job->block.span_count; i++) {
        ferry_span piece = ferry_block_piece(&job->block, i);
        uint64_t offset = first_difference(job, piece);
        if (offset != piece.end)
            return FERRY_RECORD(FERRY_ERROR_SYSTEM, -EIO, job->request->file->path, offset, false,
                                "validation failed: the file and memory differ at offset %" PRIu64,
                                offset);
    }
    return 0;
}
