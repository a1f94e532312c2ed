#ifndef NATIVE_STORE_H
#define NATIVE_STORE_H

#include <Python.h>

int store_add_to_module(PyObject *module);

#endif
