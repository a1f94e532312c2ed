/* The saved settings: where the file is, and what its lines mean. */
#ifndef FERRY_CONFIG_SETTINGS_H
#define FERRY_CONFIG_SETTINGS_H

#include "tensorferry.h"

/* The saved file's options, if there is one, and the environment's over them. */
int ferry_settings_of_default_engine(ferry_engine_options *options);

#endif
