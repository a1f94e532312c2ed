/* Refusing a workload that can't fit, before it fills a drive or meets the OOM killer. */
#ifndef CLI_ROOM_H
#define CLI_ROOM_H

#include "workload.h"

/**
 * Check that each directory takes files and has the space, and that there is memory for
 * the data and for what each lane may stage. Returns an exit status, having complained.
 */
int room_check(const workload *work, uint64_t staging_bytes);

#endif
