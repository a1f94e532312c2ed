/* tensorferry.Request. */
#ifndef NATIVE_REQUEST_H
#define NATIVE_REQUEST_H

#include <Python.h>

#include "transfer.h"

/*
 * Wrap a started transfer, taking over the caller's use of it, also on failure. The Request keeps
 * owner (whatever it runs on) alive until it has been waited for, and names path in its errors.
 * If path is a tuple of directories, a failure names the one where it happened.
 */
PyObject *request_wrap(struct transfer *transfer, PyObject *owner, PyObject *path);

#endif
