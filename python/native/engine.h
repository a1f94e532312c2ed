/* tensorferry.Engine. */
#ifndef NATIVE_ENGINE_H
#define NATIVE_ENGINE_H

#include <Python.h>
#include <tensorferry.h>

/*
 * Get the handle of an Engine, or NULL for None, and keep it valid until engine_unpin(), even if
 * another thread closes the engine. Gives 0, or -1 with an exception set.
 */
int engine_pin(PyObject *engine, ferry_engine **handle);
void engine_unpin(PyObject *engine);

/* Run a library call that opens path on an Engine or None, without the GIL. Gives 0, or raises. */
typedef int path_opener(ferry_engine *engine, const char *path, void *context);
int engine_open_path(PyObject *engine, PyObject *path, path_opener *opener, void *context);

#endif
