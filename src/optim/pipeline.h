/* Works on chunks one by one, while later ones are being read and earlier ones written. */
#ifndef FERRY_OPTIM_PIPELINE_H
#define FERRY_OPTIM_PIPELINE_H

#include "optim/chunk_map.h"

#define FERRY_MOST_BUFFERS 64

typedef struct ferry_pipeline {
    ferry_store *store;
    uint64_t serial; /* Keeps its keys apart from those of others in the store. */
    ferry_chunk_map chunk_map;
    /* Each buffer holds one part of one chunk, and has at most one request. */
    float *memory; /* NULL between passes, unless the last one failed. */
    size_t memory_size;
    size_t buffer_count;
    ferry_request *requests[FERRY_MOST_BUFFERS];
} ferry_pipeline;

/* One chunk in memory, and the pieces that want it. */
typedef struct ferry_visit {
    const ferry_piece *pieces;
    size_t piece_count;
    const ferry_encoding *encoding;
    void *state[FERRY_ADAMW_PARTS]; /* NULL for a part that no piece names. */
} ferry_visit;

typedef struct ferry_pass {
    const ferry_pieces *pieces; /* Sorted. */
    int (*work)(void *context, const ferry_visit *visit);
    void *context;
    bool writes_back;
    const ferry_adamw_hooks *hooks;
} ferry_pass;

void ferry_pipeline_init(ferry_pipeline *pipeline, ferry_store *store, uint64_t memory_limit);

/* Before each pass: take over the buffers that any pipeline used last, or allocate some. */
int ferry_pipeline_acquire_buffers(ferry_pipeline *pipeline);

/* After a failure, requests may go on in the pipeline's own memory; the next pass waits. */
int ferry_pipeline_run(ferry_pipeline *pipeline, const ferry_pass *pass);

/* Deletes its values from the store. */
void ferry_pipeline_destroy(ferry_pipeline *pipeline);

#endif
