/* Copying memory, for snapshots. */
#ifndef NATIVE_COPY_H
#define NATIVE_COPY_H

#include <Python.h>

int copy_add_to_module(PyObject *module);

#endif
