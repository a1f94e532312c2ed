/* Running tune's search on real drives, within its time and its bytes. */
#ifndef CLI_TUNE_RUN_H
#define CLI_TUNE_RUN_H

#include "tune/record.h"

/**
 * Fill in the rest of a record that holds the workload, the limits and any axes of the grid.
 * A size or a write limit of 0 is chosen here. Returns an exit status, having complained.
 *
 * The record must be in memory that is shared with child processes.
 */
int tune_run(tune_record *record);

#endif
