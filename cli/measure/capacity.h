/* Refusing a workload that can't fit, before it fills a drive or meets the OOM killer. */
#ifndef CLI_MEASURE_CAPACITY_H
#define CLI_MEASURE_CAPACITY_H

#include "measure/workload.h"

/**
 * Check that each directory takes files and has the space, and that there is memory for
 * the data and for what each client may stage. Returns an exit status, having complained.
 */
int capacity_check(const workload *work, uint64_t staging_bytes);

#endif
