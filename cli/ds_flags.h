/* The flags of DeepSpeed's ds_io and ds_nvme_tune, so that their command lines work here. */
#ifndef CLI_DS_FLAGS_H
#define CLI_DS_FLAGS_H

#include "flags.h"
#include "workload.h"

#define DS_FLAGS_TITLE "As in ds_io and ds_nvme_tune (underscores work too)"

enum { MOST_DIRECTORIES = 1024 };

typedef struct ds_habits {
    workload *work;
    bool skips[OPERATION_COUNT];
    bool times_warm_up;
    uint64_t bytes_per_directory;
    char *directories[MOST_DIRECTORIES];
    unsigned gpus[MOST_DIRECTORIES];
    size_t directory_count;
    bool maps_gpus;
} ds_habits;

/** The group's target is a ds_habits. */
extern const flag ds_flags[];

void ds_habits_init(ds_habits *habits, workload *work);

/**
 * Complete the workload from these flags and the operands, which are directories too. It
 * points into habits afterwards. Returns an exit status, having complained.
 */
int ds_habits_apply(ds_habits *habits, const char *command, const command_line *line);

#endif
