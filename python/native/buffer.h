/* tensorferry.empty() and the bytes that it returns. */
#ifndef NATIVE_BUFFER_H
#define NATIVE_BUFFER_H

#include <Python.h>

int buffer_add_to_module(PyObject *module);

#endif
