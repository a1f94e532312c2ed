#include "tune/report.h"

#include <math.h>
#include <string.h>

static void print_heading(FILE *out)
{
    fprintf(out, "%-11s", "");
    for (knob which = 0; which < KNOB_COUNT; which++)
        fprintf(out, " %s", knob_name(which));
    fprintf(out, "  %9s %10s\n", "read GB/s", "write GB/s");
}

static void print_row(FILE *out, const char *label, const setting *of, speeds speed)
{
    fprintf(out, "%-11s", label);
    for (knob which = 0; which < KNOB_COUNT; which++)
        fprintf(out, " %-*s", (int)strlen(knob_name(which)),
                knob_text(which, of->value[which]).text);
    for (operation which = 0; which < OPERATION_COUNT; which++)
        if (isnan(speed.of[which]))
            fprintf(out, " %10s", "-");
        else
            fprintf(out, " %10.3f", speed.of[which]);
    fputc('\n', out);
}

void tune_report_table(FILE *out, const tune_record *record)
{
    for (size_t i = 0; i < record->work.directory_count; i++) {
        fputs("directory   ", out);
        text_print_visibly(out, record->work.directories[i]);
        fputc('\n', out);
    }
    fprintf(out, "search      %s\n\n", record_effort(record).text);
    print_heading(out);
    const setting *defaults = &record->space.defaults;
    print_row(out, "defaults", defaults, record_speeds(record, defaults));
    if (record->has_challenger)
        print_row(out, "challenger", &record->challenger,
                  record_speeds(record, &record->challenger));
    fprintf(out, "\n%s\n", record_verdict(record).text);
    if (!record->cold)
        fputs("The files stayed in memory, so this does not measure a drive.\n", out);
}

void tune_report_trials(FILE *out, const tune_record *record)
{
    print_heading(out);
    for (const trial *each = record->trials; each < record->trials + record->trial_count; each++)
        print_row(out, stage_name(each->stage), &each->tried, each->speed);
    fputc('\n', out);
}

static void write_value(json_writer *json, const char *key, knob which, uint32_t value)
{
    if (which == KNOB_BACKEND)
        json_string(json, key, knob_text(which, value).text);
    else if (which == KNOB_SINGLE_SUBMIT || which == KNOB_OVERLAP_EVENTS)
        json_bool(json, key, value == FERRY_ON);
    else
        json_integer(json, key, value);
}

void tune_write_aio(json_writer *json, const setting *chosen)
{
    static const knob knobs[] = {KNOB_BLOCK_SIZE, KNOB_QUEUE_DEPTH, KNOB_SINGLE_SUBMIT,
                                 KNOB_OVERLAP_EVENTS};
    json_begin_object(json, "aio");
    for (size_t i = 0; i < sizeof knobs / sizeof *knobs; i++)
        write_value(json, knob_name(knobs[i]), knobs[i], chosen->value[knobs[i]]);
    json_integer(json, "intra_op_parallelism", chosen->value[KNOB_THREADS]);
    json_end_object(json);
}

static void write_setting(json_writer *json, const setting *of, speeds speed)
{
    json_begin_object(json, "engine");
    for (knob which = 0; which < KNOB_COUNT; which++)
        write_value(json, knob_name(which), which, of->value[which]);
    json_end_object(json);
    json_number(json, "gb_per_s", speed.overall);
    json_number(json, "read_gb_per_s", speed.of[OPERATION_READ]);
    json_number(json, "write_gb_per_s", speed.of[OPERATION_WRITE]);
}

static void write_side(json_writer *json, const char *key, const tune_record *record,
                       const setting *of)
{
    if (!of) {
        json_null(json, key);
        return;
    }
    json_begin_object(json, key);
    write_setting(json, of, record_speeds(record, of));
    json_end_object(json);
}

static void write_final(json_writer *json, const tune_record *record)
{
    if (record->outcome == OUTCOME_UNTESTED) {
        json_null(json, "final");
        return;
    }
    json_begin_object(json, "final");
    json_integer(json, "rounds", record->final.rounds);
    json_number(json, "ratio", record->final.ratio);
    json_number(json, "low", record->final.low);
    json_number(json, "high", record->final.high);
    json_end_object(json);
}

static void write_grid(json_writer *json, const char *key, const grid *space)
{
    json_begin_object(json, key);
    for (knob which = 0; which < KNOB_COUNT; which++) {
        json_begin_array(json, knob_name(which));
        for (size_t i = 0; i < space->axes[which].count; i++)
            write_value(json, NULL, which, space->axes[which].values[i]);
        json_end_array(json);
    }
    json_end_object(json);
}

void tune_report_json(FILE *out, const tune_record *record)
{
    json_writer json = {.out = out};
    json_begin_object(&json, NULL);
    tune_write_aio(&json, record_chosen(record));
    json_string(&json, "written_by", "tensorferry tune");
    write_setting(&json, record_chosen(record), record_speeds(record, record_chosen(record)));
    json_bool(&json, "kept_defaults", record->outcome != OUTCOME_CHALLENGER);
    json_string(&json, "verdict", record_verdict(record).text);
    write_side(&json, "defaults", record, &record->space.defaults);
    write_side(&json, "challenger", record, record->has_challenger ? &record->challenger : NULL);
    write_final(&json, record);
    workload_write_json(&json, &record->work);
    json_bool(&json, "cold", record->cold);
    json_number(&json, "seconds", record->seconds);
    json_integer(&json, "written_bytes", record->written_bytes);
    json_integer(&json, "max_written_bytes", record->write_limit_bytes);
    write_grid(&json, "grid", &record->space);
    write_grid(&json, "survivors", &record->survivors);

    json_begin_array(&json, "trials");
    for (const trial *each = record->trials; each < record->trials + record->trial_count; each++) {
        json_begin_object(&json, NULL);
        json_string(&json, "stage", stage_name(each->stage));
        json_number(&json, "seconds", each->ended_seconds);
        write_setting(&json, &each->tried, each->speed);
        json_end_object(&json);
    }
    json_end_array(&json);
    json_string(&json, "version", ferry_version());
    json_end_object(&json);
}
