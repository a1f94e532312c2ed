/* tensorferry.File. */
#ifndef NATIVE_FILE_H
#define NATIVE_FILE_H

#include <Python.h>

/* Finish the requests of every open file, and report failed writes that nobody has seen. */
void files_finish_at_exit(void);

int file_add_to_module(PyObject *module);

#endif
