/* Timing one engine after another on the same clients, files and memory. */
#ifndef CLI_TUNE_EXPERIMENT_H
#define CLI_TUNE_EXPERIMENT_H

#include "measure/workload.h"

typedef struct experiment experiment;

typedef struct experiment_plan {
    /** Runs once, in a worker process, when the files have been written once. */
    void (*lead)(experiment *shared, void *context);
    /** Runs in the parent. */
    void (*show_progress)(void *context);
    void *context;
} experiment_plan;

/** Returns an exit status, having complained. */
int experiment_run(const workload *work, uint64_t staging_bytes, const experiment_plan *plan);

typedef struct timing {
    double seconds[OPERATION_COUNT]; /**< Of all the workload's loops; 0 if not asked for. */
    bool cold;
} timing;

/** Time every client on a new engine. Returns false if such engines do not start. */
bool experiment_time(experiment *shared, const ferry_engine_options *options,
                     const bool measures[OPERATION_COUNT], timing *taken);

#endif
