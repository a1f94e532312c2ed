/* Turning the library's errors into Python exceptions. */
#ifndef NATIVE_ERRORS_H
#define NATIVE_ERRORS_H

#include <Python.h>

/* Raise ferry_last_error(). path is the caller's spelling of the file, or NULL. Returns NULL. */
PyObject *raise_last_error(PyObject *path);

/* Likewise for a store or a model, which has several paths: under the path that the error names. */
PyObject *raise_last_store_error(void);

/* Raise TypeError("<expectation>, not <type of object>"). Returns NULL. */
PyObject *raise_wrong_type(const char *expectation, PyObject *object);

/* Raise io.UnsupportedOperation for a write to a read-only file. Returns NULL. */
PyObject *raise_not_writable(PyObject *path);

/* As PyObject_HasAttrString(), but any failure other than AttributeError is raised, and gives -1.
 */
int has_attribute(PyObject *object, const char *name);

/* The exception in progress, if any, put aside while clean-up runs Python code. */
typedef struct saved_error {
    PyObject *type, *value, *traceback;
} saved_error;

saved_error save_error(void);
void restore_error(saved_error saved);
void discard_error(saved_error saved);

/* Put the exception in progress aside, or drop it if first already holds one. */
void keep_first_error(saved_error *first);

#endif
