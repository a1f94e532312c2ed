#include "engine/queue/order.h"

#include "base/arithmetic.h"

enum { FEWEST_ADMITTED = 256, MOST_ADMITTED = 4096 };

static ferry_request *request_at(const ferry_link *link)
{
    return FERRY_OWNER(link, ferry_request, in_file);
}

void ferry_order_reset(ferry_file *file)
{
    ferry_list_init(&file->requests);
    file->admitted_end = &file->requests;
    file->admitted_count = file->admitted_writes = 0;
    file->awaited = UINT64_MAX;
}

/* writer writes; other may read or write. */
static bool conflict(const ferry_file *file, const ferry_request *writer,
                     const ferry_request *other)
{
    if (file->is_in_order)
        return true;
    const uint64_t alignment = file->geometry.alignment, size = file->known_size;
    /* Whether a read finds the end of the file depends on every write that moves that end. */
    if (!ferry_request_writes(other) && other->end > size &&
        ferry_align_up(writer->end, alignment) > size)
        return true;
    const bool pads =
        writer->intent == FERRY_WRITING_PADDED || other->intent == FERRY_WRITING_PADDED;
    const uint64_t grain = pads ? alignment : 1;
    if (ferry_align_up(writer->end, grain) <= other->begin ||
        ferry_align_down(writer->begin, grain) >= other->end)
        return false;
    return pads || !other->spans_are_apart ||
           ferry_spans_meet(writer->spans, writer->span_count, other->spans, other->span_count);
}

/* Make it wait for the latest conflicting request before it, or run it if there is none. */
static void block_or_run(ferry_request *request, ferry_on_runnable *run)
{
    ferry_file *file = request->file;
    const bool writes = ferry_request_writes(request);
    request->blocker = NULL;
    for (ferry_link *link = request->in_file.previous;
         file->admitted_writes && link != &file->requests; link = link->previous) {
        ferry_request *earlier = request_at(link);
        if (writes ? conflict(file, request, earlier)
                   : ferry_request_writes(earlier) && conflict(file, earlier, request)) {
            request->blocker = earlier;
            earlier->is_blocking = true;
            return;
        }
    }
    run(request);
}

static void admit(ferry_file *file, ferry_on_runnable *run)
{
    const ferry_engine_options *options = &file->engine->options;
    const uint64_t limit = ferry_min(
        MOST_ADMITTED, ferry_max(FEWEST_ADMITTED, 2ULL * options->threads * options->queue_depth));
    while (file->admitted_count < limit && file->admitted_end != &file->requests) {
        ferry_request *request = request_at(file->admitted_end);
        file->admitted_end = file->admitted_end->next;
        file->admitted_count++;
        file->admitted_writes += ferry_request_writes(request);
        request->is_admitted = true;
        block_or_run(request, run);
    }
}

void ferry_order_add(ferry_request *request, ferry_on_runnable *run)
{
    ferry_file *file = request->file;
    request->sequence = ++file->last_sequence;
    ferry_list_push_back(&file->requests, &request->in_file);
    if (file->admitted_end == &file->requests)
        file->admitted_end = &request->in_file;
    admit(file, run);
}

void ferry_order_remove(ferry_request *request, ferry_on_runnable *run)
{
    ferry_file *file = request->file;
    ferry_link *later = request->in_file.next;
    if (file->admitted_end == &request->in_file)
        file->admitted_end = later;
    ferry_list_remove(&request->in_file);
    if (request->is_admitted) {
        file->admitted_count--;
        file->admitted_writes -= ferry_request_writes(request);
    }
    for (; request->is_blocking && later != file->admitted_end; later = later->next)
        if (request_at(later)->blocker == request)
            block_or_run(request_at(later), run);
    admit(file, run);

    if (ferry_order_oldest(file) > file->awaited) {
        file->awaited = UINT64_MAX;
        pthread_cond_broadcast(&file->engine->file_changed);
    }
}

uint64_t ferry_order_oldest(const ferry_file *file)
{
    return ferry_list_empty(&file->requests) ? UINT64_MAX
                                             : request_at(file->requests.next)->sequence;
}

ferry_demand ferry_order_write_demand(const ferry_file *file)
{
    ferry_demand demand = {.begin = UINT64_MAX};
    for (const ferry_link *link = file->requests.next; link != file->admitted_end;
         link = link->next) {
        const ferry_request *request = request_at(link);
        if (ferry_request_writes(request) && !request->blocker && !request->status) {
            demand.begin = ferry_min(demand.begin, request->begin);
            demand.end = ferry_max(demand.end, request->end);
            demand.bytes += request->bytes;
        }
    }
    return demand;
}
