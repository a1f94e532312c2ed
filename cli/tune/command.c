/* tensorferry tune: the command line, and where the result goes. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/commands.h"
#include "common/complain.h"
#include "measure/children.h"
#include "measure/ds_flags.h"
#include "measure/workload_flags.h"
#include "tune/own_file.h"
#include "tune/report.h"
#include "tune/run.h"
#include "tune/sweep_config.h"

enum { DEFAULT_SECONDS = 15, MOST_SECONDS = 3600 };

static const char description[] =
    "Search for the backend, block size, queue depth, threads, single-submit and\n"
    "overlap-events that write and read fastest in the DIRs. Give one DIR per drive. The\n"
    "defaults stay unless another setting beats them by more than the noise.\n";

typedef struct tune_options {
    bool as_json, saves, lists_trials;
    const char *report, *log_directory, *sweep_config;
} tune_options;

typedef enum output { OUTPUT_SETTINGS, OUTPUT_REPORT, OUTPUT_LOG, OUTPUT_COUNT } output;

typedef struct outputs {
    own_file files[OUTPUT_COUNT]; /* One that is not wanted has no path. */
    char settings_path[PATH_MAX], log_path[PATH_MAX + 32];
    ferry_engine_options earlier_settings;
} outputs;

static const char *set_seconds(const flag *self, void *field, const char *text)
{
    (void)self;
    char *unit = NULL;
    double seconds = strtod(text, &unit);
    bool is_plain = unit == text + strspn(text, "0123456789.");
    if (strcmp(unit, "m") == 0)
        seconds *= 60;
    else if (*unit && strcmp(unit, "s") != 0)
        is_plain = false;
    *(double *)field = seconds;
    return is_plain && seconds >= 0.1 && seconds <= MOST_SECONDS
               ? NULL
               : "expected 0.1 to 3600 seconds, such as 15, 30s or 2m";
}

static const flag limit_flags[] = {
    {"time", "SECONDS", "how long to search (15)", set_seconds,
     offsetof(tune_record, time_limit_seconds), 0},
    {"max-written", "SIZE", "the most bytes to write in all (2G for each second)", flag_set_size,
     offsetof(tune_record, write_limit_bytes), WORKLOAD_MOST_BYTES},
    {0},
};

static const flag amount_flags[] = {
    {"size", "SIZE", "bytes per process and transfer, over all DIRs (to suit the drive)",
     flag_set_size, offsetof(workload, size_bytes), WORKLOAD_MOST_BYTES},
    {"loops", "N", "writes and reads in each trial (1)", flag_set_count, offsetof(workload, loops),
     WORKLOAD_MOST_LOOPS},
    {0},
};

static const flag output_flags[] = {
    {"json", NULL, "print JSON, whose \"aio\" suits a DeepSpeed config", flag_set_bool,
     offsetof(tune_options, as_json), 0},
    {"save", NULL, "store the result for the default engine", flag_set_bool,
     offsetof(tune_options, saves), 0},
    {"report", "FILE", "write a page of HTML with plots", flag_set_text,
     offsetof(tune_options, report), 0},
    {"verbose", NULL, "list every trial above the table", flag_set_bool,
     offsetof(tune_options, lists_trials), 0},
    {0},
};

static const flag ds_tune_flags[] = {
    {"sweep-config", "FILE", "JSON with a list of values to try for each knob", flag_set_text,
     offsetof(tune_options, sweep_config), 0},
    {"log-dir", "DIR", "also write the JSON, as tensorferry-tune.json there", flag_set_text,
     offsetof(tune_options, log_directory), 0},
    {0},
};

/* Whatever would lose the result is found before the search. */
static int prepare_outputs(const tune_options *asked, outputs *to)
{
    if (asked->saves) {
        if (ferry_settings_path(to->settings_path, sizeof to->settings_path) < 0)
            return complain(STATUS_FAILED, "%s", ferry_last_error()->message);
        if (!to->settings_path[0])
            return complain(STATUS_FAILED, "--save has nowhere to save: TENSORFERRY_SETTINGS is "
                                           "none, or HOME is not set");
        to->files[OUTPUT_SETTINGS] = (own_file){to->settings_path, TUNE_SETTINGS_PATTERN, true};
    }
    to->files[OUTPUT_REPORT] = (own_file){asked->report, TUNE_HTML_PATTERN, false};
    if (asked->log_directory) {
        snprintf(to->log_path, sizeof to->log_path, "%s/tensorferry-tune.json",
                 asked->log_directory);
        to->files[OUTPUT_LOG] = (own_file){to->log_path, TUNE_JSON_PATTERN, true};
    }
    for (output which = 0; which < OUTPUT_COUNT; which++)
        if (to->files[which].path && own_file_check(&to->files[which]) != STATUS_OK)
            return STATUS_FAILED;

    to->earlier_settings.struct_size = sizeof to->earlier_settings;
    if (asked->saves && access(to->settings_path, F_OK) == 0 &&
        ferry_settings_read(to->settings_path, &to->earlier_settings) < 0)
        return complain(STATUS_FAILED, "%s", ferry_last_error()->message);
    return STATUS_OK;
}

static int write_output(const outputs *to, output which, const tune_record *record)
{
    char *text = NULL;
    size_t size = 0;
    FILE *memory = open_memstream(&text, &size);
    if (!memory)
        return complain(STATUS_FAILED, "%s", strerror(errno));
    if (which == OUTPUT_SETTINGS)
        tune_write_settings(memory, record, &to->earlier_settings);
    else
        (which == OUTPUT_REPORT ? tune_report_html : tune_report_json)(memory, record);

    bool is_whole = !ferror(memory);
    is_whole &= fclose(memory) == 0;
    int status = is_whole ? own_file_write(&to->files[which], text, size)
                          : complain(STATUS_FAILED, "%s", strerror(ENOMEM));
    free(text);
    return status;
}

static int deliver(const tune_options *asked, const outputs *to, const tune_record *record)
{
    static const char *const news[] = {"Saved for the default engine in ", "The report is in ",
                                       "The log is in "};
    if (asked->lists_trials && !asked->as_json)
        tune_report_trials(stdout, record);
    (asked->as_json ? tune_report_json : tune_report_table)(stdout, record);
    fflush(stdout);

    for (output which = 0; which < OUTPUT_COUNT; which++) {
        if (!to->files[which].path)
            continue;
        if (write_output(to, which, record) != STATUS_OK)
            return STATUS_FAILED;
        if (!asked->as_json) {
            fputs(news[which], stdout);
            text_print_visibly(stdout, to->files[which].path);
            putchar('\n');
        }
    }
    if (!asked->as_json && asked->saves && record->outcome == OUTCOME_UNTESTED)
        puts("Nothing was judged, so the saved settings change only for knobs that were given.");
    if (!asked->as_json && !asked->saves && record->outcome == OUTCOME_CHALLENGER)
        puts("With --save, tune stores its result for the default engine.");
    return STATUS_OK;
}

static int run_command(tune_record *record, int argc, char **argv)
{
    tune_options asked = {0};
    ds_options given = {
        .work = {.processes = 1, .loops = 1, .engine = {.struct_size = sizeof given.work.engine}}};
    const flag_group groups[] = {
        {"Amount", limit_flags, record},
        {"", amount_flags, &given.work},
        {"Output", output_flags, &asked},
        {"Workload", workload_flags, &given.work},
        {"Engine (a knob that is given stays fixed)", engine_flags, &given.work.engine},
        {DS_FLAGS_TITLE, ds_flags, &given},
        {"As in ds_nvme_tune", ds_tune_flags, &asked},
        {0},
    };
    const command_syntax syntax = {"tune", "DIR...", description, groups};

    command_line line;
    int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    status = ds_options_apply(&given, "tune", &line);
    record->work = given.work;
    for (operation which = 0; which < OPERATION_COUNT; which++)
        record->measures[which] = !given.skips[which];

    outputs to = {0};
    if (status == STATUS_OK && asked.sweep_config)
        status = sweep_config_read(asked.sweep_config, &record->space);
    if (status == STATUS_OK)
        status = prepare_outputs(&asked, &to);
    if (status == STATUS_OK)
        status = tune_run(record);
    return status == STATUS_OK ? deliver(&asked, &to, record) : status;
}

int tune_main(int argc, char **argv)
{
    tune_record *record = children_share(sizeof *record);
    if (!record)
        return STATUS_FAILED;
    record->time_limit_seconds = DEFAULT_SECONDS;

    int status = run_command(record, argc, argv);
    munmap(record, sizeof *record);
    return status;
}
