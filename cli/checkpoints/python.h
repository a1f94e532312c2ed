/* Handing a command over to the Python package, which holds the formats that have pickles. */
#ifndef CLI_CHECKPOINTS_PYTHON_H
#define CLI_CHECKPOINTS_PYTHON_H

#include <stddef.h>

/**
 * Become "python -m tensorferry WORDS... REST...". words ends with NULL. It returns, with an exit
 * status, only if no Python can be started; subject is then what is said to need one.
 */
int python_take_over(const char *subject, const char *const *words, char **rest, size_t rest_count);

#endif
