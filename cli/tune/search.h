/*
 * Finding a setting that beats the defaults, in three stages that share one budget.
 *
 * survey  Settings are drawn at random, each value as often as the others. Values that
 *         clearly lose are dropped as it goes.
 * heats   The most promising settings take turns, and the slower half leaves until one is left.
 * final   That challenger and the defaults take turns. Only these trials decide, because the
 *         earlier ones that picked the challenger include its luck.
 */
#ifndef CLI_TUNE_SEARCH_H
#define CLI_TUNE_SEARCH_H

#include "tune/record.h"

typedef struct trial_runner {
    /** Fill in the speed and the time. Returns false if no engine starts with the setting. */
    bool (*run)(void *context, trial *next);
    /** The part of the budget that will be gone after one more trial. */
    double (*spent)(void *context);
    void *context;
} trial_runner;

void tune_search(tune_record *record, const trial_runner *runner);

#endif
