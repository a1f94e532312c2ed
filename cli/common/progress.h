/* One line of progress on stderr, drawn only if that is a terminal. */
#ifndef CLI_COMMON_PROGRESS_H
#define CLI_COMMON_PROGRESS_H

void progress_show(double fraction_done, const char *activity);

/** Erase the line, if there is one. Call it before printing anything else. */
void progress_clear(void);

#endif
