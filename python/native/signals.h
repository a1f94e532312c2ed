/* Making Python's signal handlers wait until some state is whole again. */
#ifndef NATIVE_SIGNALS_H
#define NATIVE_SIGNALS_H

#include <Python.h>

int signals_add_to_module(PyObject *module);

#endif
