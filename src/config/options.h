/* Engine options: their names, limits and defaults. */
#ifndef FERRY_CONFIG_OPTIONS_H
#define FERRY_CONFIG_OPTIONS_H

#include "tensorferry.h"

/* Check the caller's options (NULL for none) and fill in the defaults that are fixed. */
int ferry_options_resolve(const ferry_engine_options *given, ferry_engine_options *options);

/* Set the fields for which there is a TENSORFERRY_ variable. */
int ferry_options_from_environment(ferry_engine_options *options);

/* Each option's name in turn, and then NULL. */
const char *ferry_option_name(size_t index);

int ferry_check_switch(const char *name, ferry_switch value);

#endif
