#include "plan/span.h"

#include <stdlib.h>

#include "base/arithmetic.h"

static bool are_in_order_and_apart(const ferry_span *spans, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (spans[i].begin < spans[i - 1].end)
            return false;
    return true;
}

static int by_begin(const void *left, const void *right)
{
    const ferry_span *a = left, *b = right;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

bool ferry_spans_sort(ferry_span *spans, size_t count)
{
    if (are_in_order_and_apart(spans, count))
        return true;
    qsort(spans, count, sizeof *spans, by_begin);
    return are_in_order_and_apart(spans, count);
}

/* A binary heap of spans, the latest region on top. */
typedef struct {
    ferry_span *members;
    size_t count;
} heap;

static void heap_push(heap *open, ferry_span span)
{
    size_t at = open->count++;
    for (; at && open->members[(at - 1) / 2].region < span.region; at = (at - 1) / 2)
        open->members[at] = open->members[(at - 1) / 2];
    open->members[at] = span;
}

static void heap_pop(heap *open)
{
    ferry_span moved = open->members[--open->count];
    size_t at = 0;
    for (size_t child = 1; child < open->count; at = child, child = 2 * at + 1) {
        child += child + 1 < open->count &&
                 open->members[child + 1].region > open->members[child].region;
        if (open->members[child].region < moved.region)
            break;
        open->members[at] = open->members[child];
    }
    open->members[at] = moved;
}

ferry_span *ferry_spans_last_wins(const ferry_span *spans, size_t *count)
{
    heap open = {calloc(*count, sizeof *spans), 0};
    ferry_span *pieces = calloc(2 * *count, sizeof *spans);
    if (!open.members || !pieces) {
        free(open.members);
        free(pieces);
        return NULL;
    }
    size_t made = 0, next = 0;
    for (uint64_t at = 0; next < *count || open.count;) {
        if (!open.count)
            at = spans[next].begin;
        while (next < *count && spans[next].begin <= at)
            heap_push(&open, spans[next++]);
        ferry_span top = open.members[0];
        uint64_t end = next < *count ? ferry_min(top.end, spans[next].begin) : top.end;
        if (made && pieces[made - 1].region == top.region)
            pieces[made - 1].end = end;
        else
            pieces[made++] = (ferry_span){at, end, top.region};
        for (at = end; open.count && open.members[0].end <= at;)
            heap_pop(&open);
    }
    free(open.members);
    *count = made;
    return pieces;
}

static int by_overlap(const void *key, const void *member)
{
    const ferry_span *a = key, *b = member;
    return (a->begin >= b->end) - (a->end <= b->begin);
}

bool ferry_spans_meet(const ferry_span *a, size_t a_count, const ferry_span *b, size_t b_count)
{
    const bool a_is_shorter = a_count <= b_count;
    const ferry_span *few = a_is_shorter ? a : b, *many = a_is_shorter ? b : a;
    for (size_t i = 0; i < ferry_min(a_count, b_count); i++)
        if (bsearch(&few[i], many, ferry_max(a_count, b_count), sizeof *many, by_overlap))
            return true;
    return false;
}
