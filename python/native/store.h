/* tensorferry.Store. */
#ifndef NATIVE_STORE_H
#define NATIVE_STORE_H

#include <Python.h>
#include <tensorferry.h>

/* An open Store's handle, which lasts as long as the object. Or NULL, with an exception set. */
ferry_store *store_handle(PyObject *store);

#endif
