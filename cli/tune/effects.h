/*
 * What each value of each knob does to speed, fitted to trials that turned all knobs at once.
 *
 * The model is that the logarithm of speed is a sum with one term for each knob. So every trial
 * tells of every knob, which a few dozen noisy trials need.
 */
#ifndef CLI_TUNE_EFFECTS_H
#define CLI_TUNE_EFFECTS_H

#include "tune/record.h"

typedef struct effects {
    const grid *space;
    double mean;
    double term[KNOB_COUNT][MOST_VALUES];
    size_t trials[KNOB_COUNT][MOST_VALUES];
    double median[KNOB_COUNT][MOST_VALUES]; /**< Of the logarithms of those trials' speeds. */
    double noise; /**< The standard deviation of what is left. Infinite without enough trials. */
} effects;

effects effects_fit(const grid *space, const trial *trials, size_t count);

/** The logarithm of the speed to expect. */
double effects_predict(const effects *model, const setting *point);

/** Take out of live each value that is clearly slower than its knob's best. */
void effects_drop_losers(const effects *model, grid *live);

#endif
