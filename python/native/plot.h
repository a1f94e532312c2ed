/* Memory for many tensors that shares huge pages, and is still given back one by one. */
#ifndef NATIVE_PLOT_H
#define NATIVE_PLOT_H

#include <Python.h>

int plot_add_to_module(PyObject *module);

#endif
