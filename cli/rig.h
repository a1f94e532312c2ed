/* Timing one engine after another on the same lanes, files and memory. */
#ifndef CLI_RIG_H
#define CLI_RIG_H

#include "workload.h"

typedef struct rig rig;

typedef struct experiment {
    /** Runs once, in a worker process, when the files have been written once. */
    void (*conduct)(rig *bench, void *context);
    /** Runs in the parent. */
    void (*show_progress)(void *context);
    void *context;
} experiment;

/** Returns an exit status, having complained. */
int rig_run(const workload *work, uint64_t staging_bytes, const experiment *plan);

typedef struct timing {
    double seconds[OPERATION_COUNT]; /**< Of all the workload's loops; 0 if not asked for. */
    bool cold;
} timing;

/** Time every lane on a new engine. Returns false if such engines do not start. */
bool rig_time(rig *bench, const ferry_engine_options *options, const bool measures[OPERATION_COUNT],
              timing *taken);

#endif
