#ifndef NATIVE_WRITER_H
#define NATIVE_WRITER_H

#include <Python.h>

int writer_add_to_module(PyObject *module);

#endif
