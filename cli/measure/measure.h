/* Running a workload and boiling its samples down to figures. */
#ifndef CLI_MEASURE_MEASURE_H
#define CLI_MEASURE_MEASURE_H

#include "common/statistics.h"
#include "measure/workload.h"

/** One operation, over every loop but the warm-up. */
typedef struct figures {
    /** All processes' bytes, over the time from the barrier to the last finisher. */
    spread gb_per_s;
    double *loop_gb_per_s;
    /** How long one client's transfer took. */
    spread latency_seconds;
    double cpu_seconds_per_gib;
    uint64_t zero_copy_bytes, staged_bytes, cached_bytes, gds_bytes;
    /** No transfer began with any of its file in the page cache. */
    bool cold;
} figures;

typedef struct measurement {
    figures operations[OPERATION_COUNT];
    ferry_engine_options engine; /**< In effect. Its backend points at the field below. */
    char backend[16];
    char fallback_reason[512];
} measurement;

/** Fill in only the engine's part of result. Returns an exit status, having complained. */
int measure_resolve_engine(const workload *work, measurement *result);

/** Returns an exit status, having complained. Either way, call measurement_free(). */
int measure(const workload *work, measurement *result);

void measurement_free(measurement *result);

#endif
