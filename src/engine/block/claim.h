/*
 * Locks on a file's edge units and on its size. They are only ever tried, never waited for,
 * and a job that gets one but not the other lets go. So they can't deadlock.
 */
#ifndef FERRY_ENGINE_BLOCK_CLAIM_H
#define FERRY_ENGINE_BLOCK_CLAIM_H

#include "engine/core/job.h"

/* Past any real offset. Every release must agree on it, as on locking a unit's first byte. */
#define FERRY_SIZE_CLAIM ((uint64_t)INT64_MAX - 1)

/* Returns 1 if taken, 0 if someone else has it, or an error. */
int ferry_claim_try(ferry_file *file, ferry_claim *claim, uint64_t offset);

/* Does nothing unless it is held. Returns status, unless releasing fails. */
int ferry_claim_release(ferry_file *file, ferry_claim *claim, int status);

/* If the file ends before end, claim its size and note it. Returns as ferry_claim_try(). */
int ferry_claim_size_if_short(ferry_job *job, uint64_t end);

#endif
