/* The knobs that tune turns, and the values that it tries. */
#ifndef CLI_TUNE_GRID_H
#define CLI_TUNE_GRID_H

#include <tensorferry.h>

#include "common/text.h"

typedef enum knob {
    KNOB_BACKEND,
    KNOB_BLOCK_SIZE,
    KNOB_QUEUE_DEPTH,
    KNOB_THREADS,
    KNOB_SINGLE_SUBMIT,
    KNOB_OVERLAP_EVENTS,
    KNOB_COUNT
} knob;

/** Backends are numbered from 1 and switches are a ferry_switch, so 0 always means auto. */
typedef struct setting {
    uint32_t value[KNOB_COUNT];
} setting;

enum { MOST_VALUES = 16 };

typedef struct axis {
    uint32_t values[MOST_VALUES];
    size_t count;
} axis;

typedef struct grid {
    axis axes[KNOB_COUNT];
    setting defaults; /**< What an engine takes, given the knobs that the user fixed. */
} grid;

/** As in ferry_engine_options. */
const char *knob_name(knob which);
short_text knob_text(knob which, uint32_t value);

setting setting_of(const ferry_engine_options *options);
/** The other fields come from base. */
ferry_engine_options setting_options(const setting *chosen, const ferry_engine_options *base);
bool setting_equals(const setting *a, const setting *b);

/** Ignores a repeat. Returns false if the axis is full. */
bool axis_add(axis *along, uint32_t value);
/** along->count if it is not there. */
size_t axis_find(const axis *along, uint32_t value);

/** Fix each knob that fixed sets, and fill the axes that are empty. */
void grid_complete(grid *space, const ferry_engine_options *fixed,
                   const ferry_engine_options *in_effect);
size_t grid_size(const grid *space);
setting grid_point(const grid *space, size_t index);

#endif
