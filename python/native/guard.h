/* A with block whose end no signal handler can skip or interrupt. */
#ifndef NATIVE_GUARD_H
#define NATIVE_GUARD_H

#include <Python.h>

int guard_add_to_module(PyObject *module);

#endif
