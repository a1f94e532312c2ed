#include "engine/payload.h"

#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/crc32.h"
#include "base/error.h"
#include "memory/copy.h"
#include "os/process.h"

/* A checksum and a copy take turns on slices this small, so the second finds them in cache. */
#define SLICE_BYTES (128 * FERRY_KIB)

static char *staged(const ferry_job *job, uint64_t offset)
{
    return job->staging + (offset - job->block.offset);
}

static void add_checksum(const ferry_span *piece, uint32_t crc)
{
    const ferry_region *region = piece->region;
    __atomic_fetch_xor(region->checksum, ferry_crc32_share(crc, region->end - piece->end),
                       __ATOMIC_RELAXED);
}

static void checksum(const ferry_span *piece, const char *bytes)
{
    if (piece->region->checksum)
        add_checksum(piece, ferry_crc32(0, bytes, piece->end - piece->begin));
}

/* Copy a piece of plain memory, in either direction. */
static void copy_plain(const ferry_job *job, const ferry_span *piece, char *to, const char *from)
{
    const size_t size = piece->end - piece->begin;
    const uint64_t whole = job->request->bytes;
    if (!piece->region->checksum) {
        ferry_copy(to, from, size, whole);
        return;
    }
    uint32_t crc = 0;
    for (size_t at = 0; at < size; at += SLICE_BYTES) {
        const size_t slice = ferry_min(SLICE_BYTES, size - at);
        crc = ferry_crc32(crc, from + at, slice);
        ferry_copy(to + at, from + at, slice, whole);
    }
    add_checksum(piece, crc);
}

static void gather_strided(const ferry_span *piece, char *packed)
{
    const ferry_region *region = piece->region;
    ferry_strided_gather(region->strided, region->data, piece->begin - region->begin, packed,
                         piece->end - piece->begin);
}

static void checksum_in_place(const ferry_job *job)
{
    const ferry_span piece = ferry_block_piece(&job->block, 0);
    checksum(&piece, ferry_span_address(&piece, piece.begin));
}

void ferry_payload_load(ferry_job *job)
{
    if (!job->staging) {
        checksum_in_place(job);
        return;
    }
    const ferry_block *block = &job->block;
    /* An edge keeps what was read, up to the end of the file. Nothing stale may reach the disk. */
    uint64_t filled = block->route == FERRY_EDGE ? job->needed_end : block->offset;
    for (size_t i = 0; i < block->span_count; i++) {
        const ferry_span piece = ferry_block_piece(block, i);
        char *packed = staged(job, piece.begin);
        if (piece.begin > filled)
            memset(staged(job, filled), 0, piece.begin - filled);
        if (piece.region->strided) {
            gather_strided(&piece, packed);
            checksum(&piece, packed);
        } else {
            copy_plain(job, &piece, packed, ferry_span_address(&piece, piece.begin));
        }
        filled = ferry_max(filled, piece.end);
    }
    memset(staged(job, filled), 0, block->offset + block->length - filled);
}

int ferry_payload_deliver(ferry_job *job)
{
    if (!job->staging) {
        checksum_in_place(job);
        return 0;
    }
    uintptr_t checked_page = 0;
    for (size_t i = 0; i < job->block.span_count; i++) {
        const ferry_span piece = ferry_block_piece(&job->block, i);
        const ferry_region *region = piece.region;
        /* A tensor over a read-only mapping looks like any other, and would crash the copy. */
        char *first = region->strided ? region->data : ferry_span_address(&piece, piece.begin);
        const uintptr_t page = (uintptr_t)first | (FERRY_UNIT - 1);
        if (page != checked_page && !ferry_address_is_writable(first))
            return ferry_fail_at(-EFAULT, job->request->file->path, piece.begin,
                                 "cannot read into memory that is not writable");
        checked_page = page;

        char *packed = staged(job, piece.begin);
        if (region->strided) {
            checksum(&piece, packed);
            ferry_strided_scatter(region->strided, region->data, piece.begin - region->begin,
                                  packed, piece.end - piece.begin);
        } else {
            copy_plain(job, &piece, first, packed);
        }
    }
    return 0;
}

/* The offset of the first difference, or the piece's end. */
static uint64_t first_difference(const ferry_job *job, ferry_span piece)
{
    char gathered[32 * FERRY_KIB];
    for (uint64_t at = piece.begin; at < piece.end; at += sizeof gathered) {
        const ferry_span part = {at, ferry_min(piece.end, at + sizeof gathered), piece.region};
        const char *found = staged(job, at), *expected = gathered;
        if (piece.region->strided)
            gather_strided(&part, gathered);
        else
            expected = ferry_span_address(&part, at);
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
