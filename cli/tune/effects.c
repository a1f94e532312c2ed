#include "tune/effects.h"

#include <math.h>

#include "common/statistics.h"

enum { FITTING_PASSES = 20, FEWEST_TRIALS_TO_JUDGE = 3, FEWEST_SPARE_TRIALS = 4 };
#define STANDARD_ERRORS_TO_LOSE 2.0
#define SMALLEST_LOSS 0.05

double effects_predict(const effects *model, const setting *point)
{
    double sum = model->mean;
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const axis *along = &model->space->axes[which];
        size_t place = axis_find(along, point->value[which]);
        sum += place < along->count ? model->term[which][place] : 0;
    }
    return sum;
}

static double residual(const effects *model, const trial *of)
{
    return log(of->speed.overall) - effects_predict(model, &of->tried);
}

/* Move into one knob's terms whatever they can explain of what is left. */
static void fit_knob(effects *model, knob which, const trial *trials, size_t count)
{
    const axis *along = &model->space->axes[which];
    double sums[MOST_VALUES + 1] = {0};
    size_t counts[MOST_VALUES + 1] = {0};
    for (const trial *each = trials; each < trials + count; each++) {
        size_t place = axis_find(along, each->tried.value[which]);
        sums[place] += residual(model, each);
        counts[place]++;
    }
    for (size_t place = 0; place < along->count; place++) {
        model->trials[which][place] = counts[place];
        model->term[which][place] += counts[place] ? sums[place] / (double)counts[place] : 0;
    }
}

static double median_of(knob which, uint32_t value, const trial *trials, size_t count)
{
    static double logarithms[MOST_TRIALS];
    size_t found = 0;
    for (const trial *each = trials; each < trials + count; each++)
        if (each->tried.value[which] == value)
            logarithms[found++] = log(each->speed.overall);
    return found ? spread_of(logarithms, found).median : 0;
}

effects effects_fit(const grid *space, const trial *trials, size_t count)
{
    effects model = {.space = space, .noise = INFINITY};
    for (size_t i = 0; i < count; i++)
        model.mean += log(trials[i].speed.overall) / (double)count;
    for (int pass = 0; pass < FITTING_PASSES; pass++)
        for (knob which = 0; which < KNOB_COUNT; which++)
            fit_knob(&model, which, trials, count);

    size_t unknowns = 1;
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const axis *along = &space->axes[which];
        unknowns += along->count - 1;
        for (size_t place = 0; place < along->count; place++)
            model.median[which][place] = median_of(which, along->values[place], trials, count);
    }
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += pow(residual(&model, &trials[i]), 2);
    if (count >= unknowns + FEWEST_SPARE_TRIALS)
        model.noise = sqrt(squares / (double)(count - unknowns));
    return model;
}

static bool clearly_loses(const effects *model, knob which, size_t place, size_t rival)
{
    const size_t *trials = model->trials[which];
    if (trials[place] < FEWEST_TRIALS_TO_JUDGE || trials[rival] < FEWEST_TRIALS_TO_JUDGE)
        return false;
    /* One stall of the drive moves a term, but not a median. */
    if (model->median[which][rival] - model->median[which][place] < SMALLEST_LOSS)
        return false;
    double error = model->noise * sqrt(1 / (double)trials[place] + 1 / (double)trials[rival]);
    return model->term[which][rival] - model->term[which][place] >
           fmax(STANDARD_ERRORS_TO_LOSE * error, SMALLEST_LOSS);
}

void effects_drop_losers(const effects *model, grid *live)
{
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const axis *all = &model->space->axes[which];
        const axis before = live->axes[which];
        live->axes[which].count = 0;
        for (size_t i = 0; i < before.count; i++) {
            bool loses = false;
            for (size_t rival = 0; rival < before.count; rival++)
                loses |= clearly_loses(model, which, axis_find(all, before.values[i]),
                                       axis_find(all, before.values[rival]));
            if (!loses)
                axis_add(&live->axes[which], before.values[i]);
        }
    }
}
