/* tensorferry.Store. */
#ifndef NATIVE_STORE_H
#define NATIVE_STORE_H

#include <Python.h>
#include <tensorferry.h>

#include "store_errors.h"

/*
 * Get the handle of a Store, and keep it valid until store_unpin(), even if another thread closes
 * the store. Gives 0, or -1 with an exception set.
 */
int store_pin(PyObject *store, ferry_store **handle);
void store_unpin(PyObject *store);

int store_add_to_module(PyObject *module);

#endif
