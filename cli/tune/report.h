/* The forms of tune's result. A failed write shows in ferror(out). */
#ifndef CLI_TUNE_REPORT_H
#define CLI_TUNE_REPORT_H

#include <stdio.h>

#include "common/json.h"
#include "tune/record.h"

/* Each file that tune writes starts with its mark, by which tune knows it again. */
#define TUNE_HTML_MARK "<!DOCTYPE html>\n<!-- Written by tensorferry tune -->"
#define TUNE_HTML_PATTERN TUNE_HTML_MARK "*"
#define TUNE_SETTINGS_MARK "# Written by tensorferry tune"
#define TUNE_SETTINGS_PATTERN TUNE_SETTINGS_MARK "*"
#define TUNE_JSON_PATTERN "{\n  \"aio\": {*},\n  \"written_by\": \"tensorferry tune\"*"

void tune_report_table(FILE *out, const tune_record *record);
void tune_report_trials(FILE *out, const tune_record *record);
void tune_report_json(FILE *out, const tune_record *record);
void tune_report_html(FILE *out, const tune_record *record);

/**
 * A knob that has the value that an engine would take anyway is left to "auto". A search that
 * judged nothing changes only the knobs that were given.
 */
void tune_write_settings(FILE *out, const tune_record *record, const ferry_engine_options *earlier);

/** The "aio" member of a DeepSpeed config. */
void tune_write_aio(json_writer *json, const setting *chosen);

#endif
