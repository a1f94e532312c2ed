/* The engine's knobs as flags, for any command that starts an engine. */
#ifndef CLI_MEASURE_ENGINE_FLAGS_H
#define CLI_MEASURE_ENGINE_FLAGS_H

#include "common/flags.h"

/** The group's target is a ferry_engine_options. */
extern const flag engine_flags[];

#endif
