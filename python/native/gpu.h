/* Registering GPU memory. */
#ifndef NATIVE_GPU_H
#define NATIVE_GPU_H

#include <Python.h>

int gpu_add_to_module(PyObject *module);

#endif
