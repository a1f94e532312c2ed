/* Buffer objects, for other parts of the extension. */
#ifndef NATIVE_BUFFER_H
#define NATIVE_BUFFER_H

#include <Python.h>

/* A buffer that takes over a mapping, even if it fails. */
PyObject *buffer_adopt_mapping(void *data, size_t size);

#endif
