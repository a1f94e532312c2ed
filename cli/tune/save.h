/* tune --save: the settings file for the default engine. */
#ifndef CLI_TUNE_SAVE_H
#define CLI_TUNE_SAVE_H

#include <stdio.h>

#include "tune/record.h"

#define TUNE_SETTINGS_MARK "# Written by tensorferry tune"
#define TUNE_SETTINGS_PATTERN TUNE_SETTINGS_MARK "*"

/**
 * A knob that has the value that an engine would take anyway is left to "auto". A search that
 * judged nothing changes only the knobs that were given.
 */
void tune_write_settings(FILE *out, const tune_record *record, const ferry_engine_options *earlier);

#endif
