/*
 * Guarding the read-modify-write of a unit that holds other writers' bytes too. Writing the
 * file's last unit pads the file, so that job also holds the size, and cuts the file back.
 */
#ifndef FERRY_ENGINE_BLOCK_EDGE_H
#define FERRY_ENGINE_BLOCK_EDGE_H

#include "engine/core/job.h"

/* Returns 1 if the job may go on, 0 if it must try later, or an error. */
int ferry_edge_claim(ferry_job *job);

/*
 * Likewise for a write through the page cache. It rewrites nothing itself, but a direct writer
 * of the same unit would put the old bytes back.
 */
int ferry_edge_claim_cached(ferry_job *job);

/* Where the unit's present contents end. */
uint64_t ferry_edge_old_end(const ferry_job *job);

/* Returns status, unless something fails here. */
int ferry_edge_release(ferry_job *job, int status);

#endif
