#include "tune/search.h"

#include <math.h>

#include "common/pattern.h"
#include "common/statistics.h"
#include "tune/effects.h"

enum {
    TRIALS_BETWEEN_DROPS = 4,
    MOST_ENTRANTS = 8,
    FEWEST_FINAL_ROUNDS = 3,
    MOST_FAILURES_IN_A_ROW = 64
};
#define SURVEY_ENDS 0.35
#define HEATS_END 0.65
#define SMALLEST_GAIN 1.02

typedef struct search {
    tune_record *record;
    const trial_runner *runner;
    double spent_at_start;
    uint64_t draws;
    axis undrawn[KNOB_COUNT];
} search;

typedef struct entrant {
    setting tried;
    double score;
} entrant;

/* Best first. */
typedef struct ranking {
    entrant entrants[MOST_ENTRANTS];
    size_t count;
} ranking;

static double progress(const search *self)
{
    double spent = fmax(self->runner->spent(self->runner->context),
                        (double)(self->record->trial_count + 1) / MOST_TRIALS);
    return spent > 1 ? INFINITY : (spent - self->spent_at_start) / (1 - self->spent_at_start);
}

/* NULL if no engine starts with the setting. */
static const trial *attempt(search *self, const setting *tried)
{
    tune_record *record = self->record;
    trial *next = &record->trials[record->trial_count];
    *next = (trial){.tried = *tried, .stage = record->stage};
    if (!self->runner->run(self->runner->context, next)) {
        record->some_would_not_start = true;
        return NULL;
    }
    record->trial_count++;
    return next;
}

/* Each knob draws from its live values, and repeats none until all have been drawn. */
static setting draw(search *self)
{
    setting drawn;
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const axis *live = &self->record->survivors.axes[which];
        axis *left = &self->undrawn[which];
        do {
            if (!left->count)
                *left = *live;
            size_t place = pattern_derive(0, self->draws++) % left->count;
            drawn.value[which] = left->values[place];
            left->values[place] = left->values[--left->count];
        } while (axis_find(live, drawn.value[which]) == live->count);
    }
    return drawn;
}

static void survey(search *self)
{
    tune_record *record = self->record;
    for (unsigned failures = 0;
         failures < MOST_FAILURES_IN_A_ROW && progress(self) <= SURVEY_ENDS;) {
        setting drawn = draw(self);
        failures = attempt(self, &drawn) ? 0 : failures + 1;
        if (record->trial_count % TRIALS_BETWEEN_DROPS == 0) {
            effects model = effects_fit(&record->space, record->trials, record->trial_count);
            effects_drop_losers(&model, &record->survivors);
        }
        if (grid_size(&record->survivors) == 1)
            return;
    }
}

/* Keep the best `most` that are offered, each once. */
static void offer(ranking *best, size_t most, entrant offered)
{
    for (size_t i = 0; i < best->count; i++)
        if (setting_equals(&best->entrants[i].tried, &offered.tried))
            return;
    size_t place = best->count < most ? best->count++ : most;
    for (; place && best->entrants[place - 1].score < offered.score; place--)
        if (place < most)
            best->entrants[place] = best->entrants[place - 1];
    if (place < most)
        best->entrants[place] = offered;
}

/* Half by the model, and the rest by their own trials, for what a sum of terms can't show. */
static ranking pick_entrants(const tune_record *record)
{
    const setting *defaults = &record->space.defaults;
    const effects model = effects_fit(&record->space, record->trials, record->trial_count);
    ranking picked = {0};
    for (size_t i = 0, size = grid_size(&record->survivors); i < size; i++) {
        setting point = grid_point(&record->survivors, i);
        if (!setting_equals(&point, defaults))
            offer(&picked, MOST_ENTRANTS / 2, (entrant){point, effects_predict(&model, &point)});
    }
    for (size_t i = 0; i < picked.count; i++)
        picked.entrants[i].score = INFINITY;
    for (const trial *each = record->trials; each < record->trials + record->trial_count; each++)
        if (!setting_equals(&each->tried, defaults))
            offer(&picked, MOST_ENTRANTS,
                  (entrant){each->tried, record_speeds(record, &each->tried).overall});
    return picked;
}

/* Whole rounds, as many as come closest to the given progress. */
static void race(search *self, const ranking *racing, double until)
{
    for (size_t round = 0;; round++) {
        const double before = progress(self);
        bool any_ran = false;
        for (size_t turn = 0; turn < racing->count; turn++) {
            if (progress(self) > HEATS_END)
                return;
            size_t place = round % 2 ? racing->count - 1 - turn : turn;
            any_ran |= attempt(self, &racing->entrants[place].tried) != NULL;
        }
        const double after = progress(self);
        if (!any_ran || after + (after - before) / 2 > until)
            return;
    }
}

static void heats(search *self)
{
    tune_record *record = self->record;
    ranking racing = pick_entrants(record);
    while (racing.count > 1) {
        const double now = progress(self), cuts_left = ceil(log2((double)racing.count));
        race(self, &racing, now + (HEATS_END - now) / cuts_left);
        ranking faster = {0};
        for (size_t i = 0; i < racing.count; i++) {
            const setting *tried = &racing.entrants[i].tried;
            /* 0 for a setting that never ran in the heats. */
            const double score =
                fmax(record_median(record, tried, STAGE_HEATS, OPERATION_COUNT), 0);
            offer(&faster, (racing.count + 1) / 2, (entrant){*tried, score});
        }
        racing = faster;
    }
    record->has_challenger = racing.count > 0;
    record->challenger = racing.entrants[0].tried;
}

static void final(search *self)
{
    static double log_ratios[MOST_TRIALS / 2];
    tune_record *record = self->record;
    const setting *sides[] = {&record->space.defaults, &record->challenger};
    size_t rounds = 0;
    for (bool more = true; more;) {
        const trial *results[2] = {NULL, NULL};
        for (size_t turn = 0; turn < 2 && more; turn++) {
            size_t side = (turn + rounds) % 2; /* A drift then favours neither. */
            results[side] = progress(self) <= 1 ? attempt(self, sides[side]) : NULL;
            more = results[side] != NULL;
            if (!more && side == 1 && !rounds && progress(self) <= 1)
                record->has_challenger = false; /* It does not even start. */
        }
        if (results[0] && results[1])
            log_ratios[rounds++] = log(results[1]->speed.overall / results[0]->speed.overall);
    }
    record->final.rounds = rounds;
    if (rounds < FEWEST_FINAL_ROUNDS)
        return;

    const estimate gain = trimmed_mean(log_ratios, rounds);
    record->final = (comparison){rounds, exp(gain.value), exp(gain.value - gain.margin),
                                 exp(gain.value + gain.margin)};
    bool wins = record->final.low > 1 && record->final.ratio >= SMALLEST_GAIN;
    record->outcome = wins ? OUTCOME_CHALLENGER : OUTCOME_DEFAULTS;
}

void tune_search(tune_record *record, const trial_runner *runner)
{
    search self = {.record = record, .runner = runner};
    record->survivors = record->space;
    record->stage = STAGE_SURVEY;
    attempt(&self, &record->space.defaults); /* Even with no time left: the report needs it. */
    self.spent_at_start = fmin(runner->spent(runner->context), 0.99);
    survey(&self);
    record->stage = STAGE_HEATS;
    heats(&self);
    record->stage = STAGE_FINAL;
    if (record->has_challenger)
        final(&self);
}
