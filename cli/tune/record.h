/* All that a run of tune was asked, tried and concluded. */
#ifndef CLI_TUNE_RECORD_H
#define CLI_TUNE_RECORD_H

#include <stdatomic.h>

#include "measure/workload.h"
#include "tune/grid.h"

typedef enum stage { STAGE_SURVEY, STAGE_HEATS, STAGE_FINAL, STAGE_COUNT } stage;

typedef struct speeds {
    double of[OPERATION_COUNT]; /**< In GB/s. NaN for one that is not measured. */
    double overall;             /**< All of the bytes over all of the time. */
} speeds;

typedef struct trial {
    setting tried;
    stage stage;
    double ended_seconds;
    speeds speed;
} trial;

/** The challenger's speed as a multiple of the defaults', and a 95% interval around it. */
typedef struct comparison {
    size_t rounds;
    double ratio, low, high;
} comparison;

typedef enum outcome {
    OUTCOME_UNTESTED, /**< There was no challenger, or too few rounds to judge one. */
    OUTCOME_DEFAULTS,
    OUTCOME_CHALLENGER
} outcome;

enum { MOST_TRIALS = 8192 };

typedef struct tune_record {
    workload work;
    bool measures[OPERATION_COUNT];
    double time_limit_seconds;
    uint64_t write_limit_bytes;
    grid space;

    double seconds;
    uint64_t written_bytes;
    bool cold;
    _Atomic stage stage;
    size_t trial_count;
    trial trials[MOST_TRIALS];
    /** The grid without the values that the survey found to lose. */
    grid survivors;

    bool some_would_not_start; /**< The engine refused a setting of the grid. */
    bool has_challenger;
    setting challenger;
    comparison final;
    outcome outcome;
} tune_record;

const char *stage_name(stage which);

const setting *record_chosen(const tune_record *record);

/** Of a setting's trials from a stage on, or NaN. OPERATION_COUNT asks for the overall speed. */
double record_median(const tune_record *record, const setting *of, stage earliest, operation which);

/** Medians of the final's trials of a setting or, if it had none there, of all its trials. */
speeds record_speeds(const tune_record *record, const setting *of);

typedef struct sentence {
    char text[256];
} sentence;

/** The outcome and its grounds, in ASCII without markup. */
sentence record_verdict(const tune_record *record);
/** What was run, likewise. */
sentence record_effort(const tune_record *record);

#endif
