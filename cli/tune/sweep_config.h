/* ds_nvme_tune's --sweep_config file: a JSON object with a list of values for each flag. */
#ifndef CLI_TUNE_SWEEP_CONFIG_H
#define CLI_TUNE_SWEEP_CONFIG_H

#include "tune/grid.h"

/** Fill the axes that the file names. Returns an exit status, having complained. */
int sweep_config_read(const char *path, grid *space);

#endif
