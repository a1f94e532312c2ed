/*
 * Writing part of a unit as it is, for a file whose other writers our locks may not reach. It is
 * then the file system that keeps their bytes. NFS and FUSE take any range directly. Lustre takes
 * only whole pages that way, but keeps its clients' caches coherent.
 */
#ifndef FERRY_ENGINE_BLOCK_EXACT_H
#define FERRY_ENGINE_BLOCK_EXACT_H

#include "engine/core/job.h"

/*
 * Where such a write is known to be refused, or has just been, point its io at the page cache.
 * Returns whether it did.
 */
bool ferry_exact_reroute(ferry_job *job);

#endif
