/* The kind of work to measure and the engine's knobs, as flags that bench and tune share. */
#ifndef CLI_MEASURE_WORKLOAD_FLAGS_H
#define CLI_MEASURE_WORKLOAD_FLAGS_H

#include "common/flags.h"

/** The group's target is a workload. */
extern const flag workload_flags[];

/** The group's target is a ferry_engine_options. */
extern const flag engine_flags[];

#endif
