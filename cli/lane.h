/*
 * The worker's side of a measurement.
 *
 * A lane is one process's work in one directory, with its own thread, engine, file and
 * memory, so that no drive waits for another's queue or fsync. All lanes move in step.
 */
#ifndef CLI_LANE_H
#define CLI_LANE_H

#include "scoreboard.h"

typedef struct lane lane;

/** What a lane does once it has its file, memory and engine. index counts over all processes. */
typedef void lane_routine(lane *self, size_t index, void *context);

/** In a crew's worker: run all of one process's lanes to the end. */
void lanes_run(scoreboard *board, unsigned process, lane_routine *routine, void *context);

/** Fill the memory with data that no lane has had before. */
void lane_refill(lane *self);

/* Every lane makes these two calls together. They leave a sample, and validate if asked to. */
void lane_write(lane *self, unsigned loop);
void lane_read(lane *self, unsigned loop);

/** Change engines. After false, the lane has none. */
bool lane_restart_engine(lane *self, const ferry_engine_options *options);

#endif
