/* Checked conversion of Python arguments. Each function gives 0, or -1 with an exception set. */
#ifndef NATIVE_ARGUMENTS_H
#define NATIVE_ARGUMENTS_H

#include <Python.h>
#include <stdint.h>

/* An offset or a size, from 0 to 2^62. name appears in the error. */
int parse_byte_count(PyObject *object, const char *name, uint64_t *bytes);

/* Seconds, or None for FERRY_FOREVER. */
int parse_timeout(PyObject *object, int64_t *timeout_ns);

/* Method tables hold every signature under one pointer type. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
