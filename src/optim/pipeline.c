#include "optim/pipeline.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/wait.h"
#include "plan/plan.h"

#define LARGEST_BUFFER (4 * FERRY_MIB)
#define FEWEST_BUFFERS 16
#define POLL_INTERVAL_NS 50000000

/* A pass under way. Visit number n uses slot n % slot_count, a run of slot_size buffers. */
typedef struct progress {
    ferry_pipeline *pipeline;
    const ferry_pass *pass;
    size_t slot_size, slot_count;
    ferry_visit visits[FERRY_MOST_BUFFERS];
    size_t next_piece;
    int64_t next_poll_ns;
} progress;

typedef struct chunk_key {
    uint64_t serial, value;
} chunk_key;

static _Atomic uint64_t next_serial;
/* Buffers that no pass is using, which begin with their size. Most optimizers take turns. */
static size_t *_Atomic idle_buffers;

static chunk_key key_of(const ferry_pipeline *pipeline, size_t chunk, unsigned part)
{
    return (chunk_key){pipeline->serial, chunk * FERRY_ADAMW_PARTS + part};
}

static void free_idle(size_t *buffers)
{
    if (buffers)
        ferry_buffer_free(buffers, *buffers);
}

int ferry_pipeline_acquire_buffers(ferry_pipeline *pipeline)
{
    if (pipeline->memory)
        return 0;
    size_t size = pipeline->buffer_count * pipeline->chunk_map.chunk_elements * sizeof(float);
    size_t *idle = atomic_exchange(&idle_buffers, NULL);
    void *memory = idle;
    int rc = 0;
    if (idle && *idle >= size) {
        size = *idle;
    } else {
        free_idle(idle);
        rc = ferry_buffer_alloc(size, &memory);
    }
    pipeline->memory = memory;
    pipeline->memory_size = size;
    return rc;
}

static void release_buffers(ferry_pipeline *pipeline)
{
    void *memory = pipeline->memory;
    pipeline->memory = NULL;
    memcpy(memory, &pipeline->memory_size, sizeof(size_t));
    free_idle(atomic_exchange(&idle_buffers, memory));
}

void ferry_pipeline_init(ferry_pipeline *pipeline, ferry_store *store, uint64_t memory_limit)
{
    uint64_t size = LARGEST_BUFFER;
    while (size > FERRY_SMALLEST_ZERO_COPY && size * 2 * FEWEST_BUFFERS > memory_limit)
        size /= 2;
    const size_t count =
        ferry_min(ferry_max(memory_limit / size, FEWEST_BUFFERS), FERRY_MOST_BUFFERS);
    *pipeline = (ferry_pipeline){.store = store,
                                 .chunk_map.chunk_elements = size / sizeof(float),
                                 .serial = next_serial++,
                                 .buffer_count = count};
}

static int poll_if_due(progress *run)
{
    const ferry_adamw_hooks *hooks = run->pass->hooks;
    if (!hooks->poll)
        return 0;
    const int64_t now_ns = ferry_now_ns();
    if (now_ns < run->next_poll_ns)
        return 0;
    run->next_poll_ns = now_ns + POLL_INTERVAL_NS;
    int rc = hooks->poll(hooks->context);
    return rc < 0 ? ferry_errno_error(rc, NULL, "stopped by the poll hook") : 0;
}

static void drop_request(ferry_pipeline *pipeline, size_t buffer)
{
    ferry_request_free(pipeline->requests[buffer]);
    pipeline->requests[buffer] = NULL;
}

/* Wait until a buffer is out of use. Gives its request's outcome if that is wanted. */
static int await_buffer(progress *run, size_t buffer, bool wants_outcome)
{
    ferry_request *request = run->pipeline->requests[buffer];
    if (!request)
        return 0;
    int rc;
    do {
        if ((rc = poll_if_due(run)) < 0)
            return rc;
        rc = ferry_request_wait(request, POLL_INTERVAL_NS);
    } while (rc == -ETIMEDOUT);
    drop_request(run->pipeline, buffer);
    return wants_outcome ? rc : 0;
}

static int await_slot(progress *run, size_t slot)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < run->slot_size; i++)
        rc = await_buffer(run, slot * run->slot_size + i, true);
    return rc;
}

/* Start reading or writing each part of a slot's chunk. */
static int start_transfers(progress *run, size_t slot, bool writing)
{
    ferry_pipeline *pipeline = run->pipeline;
    const ferry_visit *visit = &run->visits[slot];
    ferry_chunk *chunk = &pipeline->chunk_map.chunks[visit->pieces->chunk];
    ferry_request **request = &pipeline->requests[slot * run->slot_size];
    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++) {
        if (!visit->state[part])
            continue;
        const chunk_key key = key_of(pipeline, visit->pieces->chunk, part);
        const size_t size = ferry_chunk_map_bytes(&pipeline->chunk_map,
                                                  chunk->encoding->formats[part], chunk->elements);
        const ferry_segment memory = {visit->state[part], size, 0, NULL};
        int rc = 0;
        if (writing) {
            rc = ferry_store_put(pipeline->store, &key, sizeof key, &memory, request);
            chunk->stored |= 1U << part;
        } else if (chunk->stored >> part & 1) {
            rc = ferry_store_get(pipeline->store, &key, sizeof key, &memory, request);
        } else {
            memset(memory.data, 0, memory.size);
        }
        if (rc < 0)
            return rc;
        request++;
    }
    return 0;
}

/* Give a slot to the next chunk, once its last one is written, and start reading. */
static int begin_visit(progress *run, size_t slot)
{
    int rc = await_slot(run, slot);
    if (rc < 0)
        return rc;
    const ferry_pieces *pieces = run->pass->pieces;
    ferry_visit *visit = &run->visits[slot];
    *visit = (ferry_visit){.pieces = &pieces->items[run->next_piece]};
    visit->encoding = run->pipeline->chunk_map.chunks[visit->pieces->chunk].encoding;
    ferry_parts parts = 0;
    while (run->next_piece < pieces->count &&
           pieces->items[run->next_piece].chunk == visit->pieces->chunk) {
        parts |= pieces->items[run->next_piece++].parts;
        visit->piece_count++;
    }
    size_t buffer = slot * run->slot_size;
    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++)
        if (parts >> part & 1)
            visit->state[part] =
                run->pipeline->memory + buffer++ * run->pipeline->chunk_map.chunk_elements;
    return start_transfers(run, slot, false);
}

static int finish_visit(progress *run, size_t slot)
{
    int rc = await_slot(run, slot);
    if (rc == 0)
        rc = run->pass->work(run->pass->context, &run->visits[slot]);
    if (rc == 0 && run->pass->writes_back)
        rc = start_transfers(run, slot, true);
    return rc == 0 ? poll_if_due(run) : rc;
}

static int visit_all(progress *run)
{
    const size_t slot_count = run->slot_count;
    assert(slot_count >= FEWEST_BUFFERS / FERRY_ADAMW_PARTS);
    /* Half of the slots read ahead, which leaves the other half to write behind. */
    const size_t read_ahead = run->pass->writes_back ? slot_count / 2 : slot_count;
    const size_t piece_count = run->pass->pieces->count;
    size_t begun = 0, finished = 0;
    int rc = 0;
    while (rc == 0 && (run->next_piece < piece_count || finished < begun)) {
        if (run->next_piece < piece_count && begun - finished < read_ahead)
            rc = begin_visit(run, begun++ % slot_count);
        else
            rc = finish_visit(run, finished++ % slot_count);
    }
    for (size_t slot = 0; rc == 0 && slot < slot_count; slot++)
        rc = await_slot(run, slot);
    return rc;
}

/* Cancelling records errors of its own, which must not hide the cause. */
static int give_up(ferry_pipeline *pipeline, int rc)
{
    ferry_error *cause = ferry_error_save();
    for (size_t i = 0; i < pipeline->buffer_count; i++)
        if (pipeline->requests[i])
            ferry_request_cancel(pipeline->requests[i]);
    rc = ferry_error_restore(cause, rc);
    free(cause);
    return rc;
}

int ferry_pipeline_run(ferry_pipeline *pipeline, const ferry_pass *pass)
{
    ferry_parts all_parts = 0;
    for (size_t i = 0; i < pass->pieces->count; i++)
        all_parts |= pass->pieces->items[i].parts;
    progress run = {.pipeline = pipeline, .pass = pass};
    run.slot_size = ferry_max(1, __builtin_popcount(all_parts));
    run.slot_count = pipeline->buffer_count / run.slot_size;

    int rc = 0;
    for (size_t i = 0; rc == 0 && i < pipeline->buffer_count; i++)
        rc = await_buffer(&run, i, false);
    if (rc == 0)
        rc = visit_all(&run);
    if (rc < 0)
        return give_up(pipeline, rc);
    release_buffers(pipeline);
    return 0;
}

static void delete_values(ferry_pipeline *pipeline)
{
    for (size_t chunk = 0; chunk < pipeline->chunk_map.chunk_count; chunk++) {
        for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++) {
            const chunk_key key = key_of(pipeline, chunk, part);
            (void)ferry_store_delete(pipeline->store, &key, sizeof key);
        }
    }
}

void ferry_pipeline_destroy(ferry_pipeline *pipeline)
{
    for (size_t i = 0; i < pipeline->buffer_count; i++) {
        if (pipeline->requests[i])
            ferry_request_wait(pipeline->requests[i], FERRY_FOREVER);
        drop_request(pipeline, i);
    }
    ferry_buffer_free(pipeline->memory, pipeline->memory_size);
    free_idle(atomic_exchange(&idle_buffers, NULL));
    delete_values(pipeline);
    ferry_chunk_map_destroy(&pipeline->chunk_map);
}
