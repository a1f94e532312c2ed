/*
 * A job is one step of a request on one worker: sizing the file, or one block. It never waits
 * for a lock, cuFile or staging. It says what it needs, and the worker comes back to it.
 */
#ifndef FERRY_ENGINE_BLOCK_JOB_H
#define FERRY_ENGINE_BLOCK_JOB_H

#include "engine/core/file.h"
#include "engine/core/request.h"
#include "gpu/copier.h"
#include "memory/staging.h"

typedef enum ferry_job_need {
    FERRY_NEEDS_IO,     /* Run its io, then call ferry_job_resume(). */
    FERRY_NEEDS_THREAD, /* For ferry_job_block(). Then call ferry_job_resume(). */
    FERRY_NEEDS_STAGING,
    FERRY_NEEDS_TIME, /* For a lock or a GPU. For these two, call ferry_job_start() again later. */
    FERRY_NEEDS_RESTART, /* Call it again now. */
    FERRY_NEEDS_NOTHING
} ferry_job_need;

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

ferry_job_need ferry_job_start(ferry_job *job);
ferry_job_need ferry_job_resume(ferry_job *job);

/* The part of a job that blocks, in cuFile or in pwrite. Any thread may run it. */
void ferry_job_block(ferry_job *job);

static inline bool ferry_job_is_restaged(const ferry_job *job)
{
    return job->whole.length;
}

/* Whether it keeps a processor busy for long enough that the device could run dry. */
bool ferry_job_is_heavy(const ferry_job *job);

#endif
