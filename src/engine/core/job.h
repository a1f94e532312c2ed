/* A job is one step of a request on one worker: sizing the file, or one block. */
#ifndef FERRY_ENGINE_CORE_JOB_H
#define FERRY_ENGINE_CORE_JOB_H

#include "engine/core/file.h"
#include "engine/core/request.h"
#include "gpu/copier.h"
#include "memory/staging.h"

/* A lock on one offset of a file, against this handle's other jobs and all other handles. */
typedef struct ferry_claim {
    ferry_link link;
    uint64_t offset;
    bool is_held;
} ferry_claim;

/* What a worker lends to its jobs. */
typedef struct ferry_job_resources {
    ferry_staging staging;
    ferry_copier copier;
} ferry_job_resources;

typedef struct ferry_job {
    ferry_job_resources *resources;
    ferry_request *request;
    ferry_phase phase;
    ferry_block block;
    int status;
    unsigned retries;

    ferry_link link; /* In one of the worker's lists, unless its io is under way. */
    ferry_io io;
    bool is_in_flight;

    char *staging; /* Holds the block's aligned range, if it is staged. */
    uint64_t staging_size;
    ferry_block whole; /* A block that could not go straight, and is being staged part by part. */
    bool is_cached;
    uint64_t needed_end; /* A read may stop here, short of its io's end. */
    unsigned stalls;     /* Results in a row that moved nothing. */
    unsigned fork_mark;
    ferry_fence *copies; /* Between staging and a GPU, under way. */

    bool has_called_cufile;
    ferry_error *cufile_error; /* The details of status, on their way from that thread. */

    ferry_claim edge, far_edge, size;
    uint64_t true_size; /* While size is held. */
} ferry_job;

static inline bool ferry_job_is_restaged(const ferry_job *job)
{
    return job->whole.length;
}

#endif
