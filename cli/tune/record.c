#include "tune/record.h"

#include <math.h>

#include "common/statistics.h"

const char *stage_name(stage which)
{
    static const char *const names[] = {"survey", "heats", "final"};
    return names[which];
}

const setting *record_chosen(const tune_record *record)
{
    return record->outcome == OUTCOME_CHALLENGER ? &record->challenger : &record->space.defaults;
}

double record_median(const tune_record *record, const setting *of, stage earliest, operation which)
{
    static double values[MOST_TRIALS];
    size_t count = 0;
    for (const trial *each = record->trials; each < record->trials + record->trial_count; each++)
        if (each->stage >= earliest && setting_equals(&each->tried, of))
            values[count++] =
                which == OPERATION_COUNT ? each->speed.overall : each->speed.of[which];
    return count ? spread_of(values, count).median : NAN;
}

static double median_speed(const tune_record *record, const setting *of, operation which)
{
    const double in_final = record_median(record, of, STAGE_FINAL, which);
    return isnan(in_final) ? record_median(record, of, STAGE_SURVEY, which) : in_final;
}

speeds record_speeds(const tune_record *record, const setting *of)
{
    speeds medians = {.overall = median_speed(record, of, OPERATION_COUNT)};
    for (operation which = 0; which < OPERATION_COUNT; which++)
        medians.of[which] = record->measures[which] ? median_speed(record, of, which) : NAN;
    return medians;
}

static const char *why_untested(const tune_record *record)
{
    if (!record->has_challenger && record->some_would_not_start)
        return "no engine starts with the other settings. Check them with 'tensorferry bench'";
    if (record->has_challenger)
        return "there were too few trials to judge. Raise --time or --max-written, or lower --size";
    return "there was no other setting to try";
}

/* Without this, "keep the defaults" beside a ratio of 1.24 reads as a mistake. */
static const char *why_no_win(const tune_record *record)
{
    if (record->outcome == OUTCOME_CHALLENGER || record->final.ratio <= 1)
        return "";
    return record->final.low > 1 ? " That gain is too small to matter."
                                 : " That gain is within the noise; a longer --time may settle it.";
}

sentence record_verdict(const tune_record *record)
{
    sentence said;
    const comparison *final = &record->final;
    if (record->outcome != OUTCOME_UNTESTED)
        snprintf(said.text, sizeof said.text,
                 "%s: over %zu rounds the challenger ran at %.2f times the defaults' speed "
                 "(95%% interval: %.2f to %.2f).%s",
                 record->outcome == OUTCOME_CHALLENGER ? "Use the challenger" : "Keep the defaults",
                 final->rounds, final->ratio, final->low, final->high, why_no_win(record));
    else
        snprintf(said.text, sizeof said.text, "Keep the defaults: %s.", why_untested(record));
    return said;
}

sentence record_effort(const tune_record *record)
{
    sentence said;
    snprintf(said.text, sizeof said.text,
             "%zu %s of %u x %s in %.1f s, on a grid of %zu; wrote %s of at most %s",
             record->trial_count, record->trial_count == 1 ? "trial" : "trials",
             record->work.processes, text_of_size(record->work.size_bytes).text, record->seconds,
             grid_size(&record->space), text_of_size(record->written_bytes).text,
             text_of_size(record->write_limit_bytes).text);
    return said;
}
