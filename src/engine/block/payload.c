#include "engine/block/payload.h"

#include <inttypes.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/block/gpu_steps.h"
#include "memory/boxes.h"
#include "memory/copy.h"
#include "os/process.h"

/* A checksum and a copy take turns on slices this small, so the second finds them in cache. */
#define SLICE_BYTES (128 * FERRY_KIB)

static char *staged(const ferry_job *job, uint64_t offset)
{
    return job->staging + (offset - job->block.offset);
}

/* A region's CRC is the XOR of its pieces', each shifted past the bytes after it, in any order. */
static void add_checksum(const ferry_span *piece, uint32_t crc)
{
    const ferry_region *region = piece->region;
    __atomic_fetch_xor(region->checksum, ferry_crc32_combine(crc, 0, region->end - piece->end),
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

/* What a GPU's copies brought, or will take, is in the order that it has there. */
static int reorder(const ferry_span *piece, bool to_gpu, char *packed)
{
    const ferry_region *region = piece->region;
    if (!region->strided)
        return 0;
    return (to_gpu ? ferry_boxes_from_row_major : ferry_boxes_to_row_major)(
        region->strided, piece->begin - region->begin, packed, piece->end - piece->begin);
}

/* The kernel has refused some page of the block, and its ends don't tell which. */
static bool every_page_is_usable(const ferry_job *job, bool is_destination)
{
    char *data = ferry_span_address(job->block.spans, job->block.begin);
    for (uint64_t at = 0; at < job->block.length; at += FERRY_UNIT)
        if (!ferry_address_is_usable(data + at, is_destination))
            return false;
    return true;
}

/*
 * A tensor over a read-only mapping, or over a file that has been cut short, looks like any
 * other, and would crash a copy. Either shows at the far end of a piece.
 */
static int check_memory(const ferry_job *job)
{
    const bool is_destination = !ferry_request_writes(job->request);
    uintptr_t checked_page = 0;
    for (size_t i = 0; i < job->block.span_count; i++) {
        const ferry_span piece = ferry_block_piece(&job->block, i);
        if (ferry_region_is_on_gpu(piece.region))
            continue;
        int64_t lowest, end = (int64_t)(piece.end - piece.region->begin);
        if (piece.region->strided)
            ferry_strided_extent(piece.region->strided, &lowest, &end);
        char *last = piece.region->data + end - 1;
        const uintptr_t page = (uintptr_t)last | (FERRY_UNIT - 1);
        if ((page != checked_page && !ferry_address_is_usable(last, is_destination)) ||
            (ferry_job_is_restaged(job) && !every_page_is_usable(job, is_destination)))
            return ferry_errno_error_at(-EFAULT, job->request->file->path, piece.begin, "%s",
                                        is_destination
                                            ? "cannot read into memory that is not writable"
                                            : "cannot write from memory that is not readable");
        checked_page = page;
    }
    return 0;
}

static void checksum_in_place(const ferry_job *job)
{
    for (size_t i = 0; i < job->block.span_count; i++) {
        const ferry_span piece = ferry_block_piece(&job->block, i);
        checksum(&piece, ferry_span_address(&piece, piece.begin));
    }
}

int ferry_payload_load(ferry_job *job)
{
    int rc = job->staging || job->request->checksums ? check_memory(job) : 0;
    if (rc < 0)
        return rc;
    if (!job->staging) {
        checksum_in_place(job);
        return 0;
    }
    const ferry_block *block = &job->block;
    /* An edge keeps what was read, up to the end of the file. Nothing stale may reach the disk. */
    uint64_t filled = block->route == FERRY_EDGE ? job->needed_end : block->offset;
    for (size_t i = 0; i < block->span_count; i++) {
        const ferry_span piece = ferry_block_piece(block, i);
        char *packed = staged(job, piece.begin);
        if (piece.begin > filled)
            memset(staged(job, filled), 0, piece.begin - filled);
        if (ferry_region_is_on_gpu(piece.region)) {
            rc = ferry_gpu_copy_piece(job, false, &piece, packed);
            if (rc < 0)
                return rc;
        } else if (piece.region->strided) {
            gather_strided(&piece, packed);
            checksum(&piece, packed);
        } else {
            copy_plain(job, &piece, packed, ferry_span_address(&piece, piece.begin));
        }
        filled = ferry_max(filled, piece.end);
    }
    memset(staged(job, filled), 0, block->offset + block->length - filled);
    return 0;
}

int ferry_payload_finish_loading(ferry_job *job)
{
    for (size_t i = 0; job->request->uses_gpu && i < job->block.span_count; i++) {
        const ferry_span piece = ferry_block_piece(&job->block, i);
        if (ferry_region_is_on_gpu(piece.region)) {
            const int rc = reorder(&piece, false, staged(job, piece.begin));
            if (rc < 0)
                return rc;
            checksum(&piece, staged(job, piece.begin));
        }
    }
    return 0;
}

void ferry_payload_unload(ferry_job *job)
{
    if (ferry_request_writes(job->request))
        checksum_in_place(job); /* XOR undoes itself. */
}

int ferry_payload_deliver(ferry_job *job)
{
    if (!job->staging) {
        checksum_in_place(job);
        return 0;
    }
    int rc = check_memory(job);
    for (size_t i = 0; rc == 0 && i < job->block.span_count; i++) {
        const ferry_span piece = ferry_block_piece(&job->block, i);
        const ferry_region *region = piece.region;
        char *packed = staged(job, piece.begin);
        if (ferry_region_is_on_gpu(region)) {
            checksum(&piece, packed);
            rc = reorder(&piece, true, packed);
            if (rc == 0)
                rc = ferry_gpu_copy_piece(job, true, &piece, packed);
        } else if (region->strided) {
            checksum(&piece, packed);
            ferry_strided_scatter(region->strided, region->data, piece.begin - region->begin,
                                  packed, piece.end - piece.begin);
        } else {
            copy_plain(job, &piece, ferry_span_address(&piece, piece.begin), packed);
        }
    }
    return rc;
}

static int compare_piece(ferry_job *job, ferry_span piece)
{
    char gathered[64 * FERRY_KIB];
    for (uint64_t at = piece.begin; at < piece.end; at += sizeof gathered) {
        const ferry_span part = {at, ferry_min(piece.end, at + sizeof gathered), piece.region};
        const char *found = staged(job, at), *expected = gathered;
        if (ferry_region_is_on_gpu(piece.region)) {
            int rc = ferry_gpu_copy_piece(job, false, &part, gathered);
            rc = ferry_copier_settle(&job->resources->copier, rc);
            if (rc == 0)
                rc = reorder(&part, false, gathered);
            if (rc < 0)
                return ferry_gpu_locate_error(job, rc);
        } else if (piece.region->strided) {
            gather_strided(&part, gathered);
        } else {
            expected = ferry_span_address(&part, at);
        }
        if (memcmp(expected, found, part.end - at) == 0)
            continue;
        uint64_t same = 0;
        while (at + same + 1 < part.end && expected[same] == found[same])
            same++;
        return FERRY_RECORD(FERRY_ERROR_SYSTEM, -EIO, job->request->file->path, at + same, false,
                            "validation failed: the file and memory differ at offset %" PRIu64,
                            at + same);
    }
    return 0;
}

int ferry_payload_compare(ferry_job *job)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < job->block.span_count; i++)
        rc = compare_piece(job, ferry_block_piece(&job->block, i));
    return rc;
}
