#include "plan/plan.h"

#include "base/arithmetic.h"

/* As FERRY_SMALLEST_ZERO_COPY, for a file that goes through the page cache. */
#define SMALL_FOR_CACHE (16 * FERRY_KIB)
/* Reading through a gap up to this wide costs less than a second request. */
#define READABLE_GAP (16 * FERRY_KIB)

void ferry_plan_start(ferry_plan *plan, const ferry_geometry *geometry, ferry_intent intent,
                      const ferry_span *spans, size_t count)
{
    *plan = (ferry_plan){*geometry, intent, spans, spans, spans + count, spans->begin};
}

/*
 * Blocks end on multiples of their size in the file. Storage has larger units of its own, such as
 * stripes, and blocks that all straddled those cost one drive a third of its speed in writing.
 */
static uint64_t next_boundary(uint64_t offset, uint64_t block_size)
{
    return offset - offset % block_size + block_size;
}

/* Whether span and the one after it can share a staged block. */
static bool joins_next(const ferry_plan *plan, const ferry_span *span)
{
    if (span + 1 == plan->end || span[1].begin < span->end)
        return false;
    switch (plan->intent) {
    case FERRY_READING:
        return span[1].begin - span->end <= READABLE_GAP;
    case FERRY_WRITING_PADDED:
        return ferry_align_down(span[1].begin, plan->geometry.alignment) <=
               ferry_align_up(span->end, plan->geometry.alignment);
    default:
        return span[1].begin == span->end;
    }
}

/* Whether the span's whole units should go straight to the device. */
static bool has_zero_copy_body(const ferry_plan *plan, const ferry_span *span)
{
    const ferry_geometry *geometry = &plan->geometry;
    uint64_t begin = ferry_align_up(span->begin, geometry->alignment);
    uint64_t end = ferry_align_down(span->end, geometry->alignment);
    if (!(span->region->kind & geometry->reachable) || begin >= end)
        return false;
    /* cuFile takes any address, at worst through a bounce buffer on the GPU itself. */
    if (span->region->kind == FERRY_MEMORY_HOST &&
        (uintptr_t)ferry_span_address(span, begin) % geometry->memory_alignment)
        return false;
    if (end - begin >= (geometry->alignment > 1 ? FERRY_SMALLEST_ZERO_COPY : SMALL_FOR_CACHE))
        return true;
    return begin == span->begin && end == span->end && !joins_next(plan, span) &&
           !(span > plan->first && joins_next(plan, span - 1));
}

/* How far a staged block at offset can go, taking in neighbours. *last is its last span. */
static uint64_t staged_reach(const ferry_plan *plan, uint64_t offset, const ferry_span **last)
{
    const uint64_t alignment = plan->geometry.alignment;
    const uint64_t limit = next_boundary(offset, plan->geometry.staged_size);
    for (const ferry_span *span = plan->next;; span++) {
        *last = span;
        uint64_t body = ferry_align_up(span->begin, alignment);
        if (body > offset && has_zero_copy_body(plan, span)) {
            if (body > span->begin)
                return ferry_min(body, limit);
            *last = span - 1;
            return span[-1].end;
        }
        if (span->end >= limit || !joins_next(plan, span) || span[1].begin >= limit)
            return ferry_min(span->end, limit);
    }
}

/* An edge takes in every span that touches its unit and that it can, so that it takes one write. */
static uint64_t edge_reach(const ferry_plan *plan, uint64_t offset, const ferry_span **last)
{
    const uint64_t limit = offset + plan->geometry.alignment;
    const ferry_span *span = plan->next;
    while (span + 1 != plan->end && span[1].begin < limit &&
           (!plan->geometry.writes_exactly || joins_next(plan, span)))
        span++;
    *last = span;
    return ferry_min(span->end, limit);
}

ferry_block ferry_plan_next(ferry_plan *plan)
{
    const uint64_t alignment = plan->geometry.alignment;
    const ferry_span *last = plan->next;
    ferry_block block = {.offset = ferry_align_down(plan->position, alignment),
                         .begin = plan->position,
                         .spans = plan->next};
    const bool is_aligned = block.begin == block.offset;
    const uint64_t body_end = ferry_align_down(last->end, alignment);

    if (is_aligned && block.begin < body_end && has_zero_copy_body(plan, last)) {
        block.route = FERRY_ZERO_COPY;
        block.end = ferry_min(body_end, next_boundary(block.begin, plan->geometry.zero_copy_size));
    } else if (plan->intent != FERRY_WRITING) {
        block.route = FERRY_STAGED;
        block.end = staged_reach(plan, block.offset, &last);
    } else {
        /* Only whole units can be written blind. */
        block.route = FERRY_STAGED;
        if (is_aligned)
            block.end = ferry_align_down(staged_reach(plan, block.offset, &last), alignment);
        if (block.end <= block.begin) {
            block.route = plan->geometry.writes_exactly ? FERRY_EXACT : FERRY_EDGE;
            block.end = edge_reach(plan, block.offset, &last);
        }
        while (last->begin >= block.end)
            last--;
    }
    block.length = ferry_align_up(block.end, alignment) - block.offset;
    block.span_count = (size_t)(last - block.spans) + 1;

    plan->next = last;
    plan->position = block.end;
    if (block.end == last->end && ++plan->next != plan->end)
        plan->position = plan->next->begin;
    return block;
}

ferry_span ferry_block_piece(const ferry_block *block, size_t index)
{
    const ferry_span *span = &block->spans[index];
    return (ferry_span){ferry_max(span->begin, block->begin), ferry_min(span->end, block->end),
                        span->region};
}
