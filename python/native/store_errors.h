/* Errors of a store, which may concern any of its directories. */
#ifndef NATIVE_STORE_ERRORS_H
#define NATIVE_STORE_ERRORS_H

#include <Python.h>

/* Raise ferry_last_error(), under the path that it names itself. Returns NULL. */
PyObject *store_raise_last_error(void);

#endif
