/* tensorferry.File. */
#ifndef NATIVE_FILE_H
#define NATIVE_FILE_H

#include <Python.h>

/* Wait for the requests of every open file. They all stay open. */
void files_drain_at_exit(void);

/* End the files that nothing collected, and report failed writes that nobody has seen. */
void files_close_at_exit(void);

#endif
