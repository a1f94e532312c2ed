/* tune --save: the settings file for the default engine. */
#include <inttypes.h>

#include "tune/report.h"

static void write_size(FILE *out, const char *name, uint64_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G"};
    size_t unit = 0;
    for (; bytes % 1024 == 0 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    fprintf(out, "%s = %" PRIu64 "%s\n", name, bytes, units[unit]);
}

static void write_switch(FILE *out, const char *name, ferry_switch value)
{
    if (value != FERRY_DEFAULT)
        fprintf(out, "%s = %s\n", name, value == FERRY_ON ? "on" : "off");
}

void tune_write_settings(FILE *out, const tune_record *record, const ferry_engine_options *earlier)
{
    fputs(TUNE_SETTINGS_MARK ", for the default engine. TENSORFERRY_ variables override it.\n"
                             "# Keep that line first. Another --save replaces comments and the six "
                             "settings that it tunes.\nversion = 1\n",
          out);
    /* "auto" stays right in a container without io_uring, and on a machine with more cores. */
    const setting *chosen = record_chosen(record);
    const setting fixed = setting_of(&record->work.engine);
    const setting before = setting_of(earlier);
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const bool is_kept =
            record->outcome == OUTCOME_UNTESTED && !fixed.value[which] && before.value[which];
        const uint32_t value = is_kept ? before.value[which] : chosen->value[which];
        if (!is_kept && !fixed.value[which] && value == record->space.defaults.value[which])
            fprintf(out, "%s = auto  # %s when tuned\n", knob_name(which),
                    knob_text(which, value).text);
        else if (which == KNOB_BLOCK_SIZE)
            write_size(out, knob_name(which), value);
        else
            fprintf(out, "%s = %s\n", knob_name(which), knob_text(which, value).text);
    }

    /* --direct and --gds say what to measure. Saved, they would refuse other file systems. */
    const uint64_t given = record->work.engine.staging_bytes;
    if (given || earlier->staging_bytes)
        write_size(out, "staging_bytes", given ? given : earlier->staging_bytes);
    write_switch(out, "direct", earlier->direct);
    write_switch(out, "gds", earlier->gds);
}
