/*
 * Running a job. It never waits for a lock, cuFile or staging. It says what it needs, and the
 * worker comes back to it.
 */
#ifndef FERRY_ENGINE_BLOCK_JOB_H
#define FERRY_ENGINE_BLOCK_JOB_H

#include "engine/core/job.h"

typedef enum ferry_job_need {
    FERRY_NEEDS_IO,     /* Run its io, then call ferry_job_resume(). */
    FERRY_NEEDS_THREAD, /* For ferry_job_block(). Then call ferry_job_resume(). */
    FERRY_NEEDS_STAGING,
    FERRY_NEEDS_TIME, /* For a lock or a GPU. For these two, call ferry_job_start() again later. */
    FERRY_NEEDS_RESTART, /* Call it again now. */
    FERRY_NEEDS_NOTHING
} ferry_job_need;

ferry_job_need ferry_job_start(ferry_job *job);
ferry_job_need ferry_job_resume(ferry_job *job);

/* The part of a job that blocks, in cuFile or in pwrite. Any thread may run it. */
void ferry_job_block(ferry_job *job);

/* Whether it keeps a processor busy for long enough that the device could run dry. */
bool ferry_job_is_heavy(const ferry_job *job);

#endif
