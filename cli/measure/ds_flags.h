/* The flags of DeepSpeed's ds_io and ds_nvme_tune, so that their command lines work here. */
#ifndef CLI_MEASURE_DS_FLAGS_H
#define CLI_MEASURE_DS_FLAGS_H

#include "common/flags.h"
#include "measure/workload.h"

#define DS_FLAGS_TITLE "As in ds_io and ds_nvme_tune (underscores work too)"

enum { MOST_DIRECTORIES = 1024 };

typedef struct ds_options {
    workload work; /**< The other flags set this too. */
    bool skips[OPERATION_COUNT];
    bool times_warm_up;
    uint64_t bytes_per_directory;
    char *directories[MOST_DIRECTORIES];
    unsigned gpus[MOST_DIRECTORIES];
    size_t directory_count;
    bool maps_gpus;
} ds_options;

/** The group's target is a ds_options. */
extern const flag ds_flags[];

/**
 * Complete the workload from these flags and the operands, which are directories too. It
 * points into given afterwards. Returns an exit status, having complained.
 */
int ds_options_apply(ds_options *given, const char *command, const command_line *line);

#endif
