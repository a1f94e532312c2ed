#ifndef NATIVE_ADAMW_H
#define NATIVE_ADAMW_H

#include <Python.h>

int adamw_add_to_module(PyObject *module);

#endif
