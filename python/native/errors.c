#include "errors.h"

#include <errno.h>
#include <string.h>
#include <tensorferry.h>

static PyObject *describe_reason(const ferry_error *error)
{
    if (error->offset == FERRY_NO_OFFSET || strstr(error->reason, "offset"))
        return PyUnicode_DecodeFSDefault(error->reason);
    return PyUnicode_FromFormat("%s at offset %llu", error->reason,
                                (unsigned long long)error->offset);
}

static void raise_os_error(const ferry_error *error, PyObject *path)
{
    /* Copy everything first: allocating an exception can run finalizers that fail anew. */
    int code = -error->code;
    PyObject *offset = error->offset == FERRY_NO_OFFSET
                           ? Py_NewRef(Py_None)
                           : PyLong_FromUnsignedLongLong(error->offset);
    PyObject *reason = offset ? describe_reason(error) : NULL;
    PyObject *exception = NULL;
    if (reason)
        exception = path ? PyObject_CallFunction(PyExc_OSError, "iOO", code, reason, path)
                         : PyObject_CallFunction(PyExc_OSError, "iO", code, reason);
    if (exception && PyObject_SetAttrString(exception, "offset", offset) == 0)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(reason);
    Py_XDECREF(offset);
}

static void raise_format_error(const ferry_error *error)
{
    const char *name = error->kind == FERRY_ERROR_CHECKSUM ? "ChecksumError" : "FormatError";
    PyObject *message = PyUnicode_DecodeFSDefault(error->message);
    PyObject *errors = message ? PyImport_ImportModule("tensorferry._errors") : NULL;
    PyObject *type = errors ? PyObject_GetAttrString(errors, name) : NULL;
    if (type)
        PyErr_SetObject(type, message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
    Py_XDECREF(message);
}

PyObject *raise_last_error(PyObject *path)
{
    const ferry_error *error = ferry_last_error();
    const bool is_format = error->kind == FERRY_ERROR_FORMAT || error->kind == FERRY_ERROR_CHECKSUM;
    if (is_format && error->code == -EBADMSG) {
        raise_format_error(error);
        return NULL;
    }
    if (is_format || error->kind == FERRY_ERROR_SYSTEM) {
        raise_os_error(error, path);
        return NULL;
    }
    PyObject *type = error->kind == FERRY_ERROR_END_OF_FILE ? PyExc_EOFError : PyExc_ValueError;
    PyObject *message = PyUnicode_DecodeFSDefault(error->message);
    if (message)
        PyErr_SetObject(type, message);
    Py_XDECREF(message);
    return NULL;
}

PyObject *raise_wrong_type(const char *expectation, PyObject *object)
{
    PyObject *name = PyType_GetName(Py_TYPE(object));
    if (name)
        PyErr_Format(PyExc_TypeError, "%s, not %U", expectation, name);
    Py_XDECREF(name);
    return NULL;
}

PyObject *raise_not_writable(PyObject *path)
{
    PyObject *io = PyImport_ImportModule("io");
    PyObject *type = io ? PyObject_GetAttrString(io, "UnsupportedOperation") : NULL;
    if (type)
        PyErr_Format(type, "%R is not open for writing", path);
    Py_XDECREF(type);
    Py_XDECREF(io);
    return NULL;
}

int has_attribute(PyObject *object, const char *name)
{
    PyObject *value = PyObject_GetAttrString(object, name);
    if (value) {
        Py_DECREF(value);
        return 1;
    }
    if (!PyErr_ExceptionMatches(PyExc_AttributeError))
        return -1;
    PyErr_Clear();
    return 0;
}

saved_error save_error(void)
{
    saved_error saved;
    PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    return saved;
}

void restore_error(saved_error saved)
{
    PyErr_Restore(saved.type, saved.value, saved.traceback);
}

void discard_error(saved_error saved)
{
    Py_XDECREF(saved.type);
    Py_XDECREF(saved.value);
    Py_XDECREF(saved.traceback);
}

PyObject *raise_last_store_error(void)
{
    const char *text = ferry_last_error()->path;
    if (!*text)
        return raise_last_error(NULL);
    PyObject *path = PyUnicode_DecodeFSDefault(text);
    if (path)
        raise_last_error(path);
    Py_XDECREF(path);
    return NULL;
}

void keep_first_error(saved_error *first)
{
    if (first->type)
        PyErr_Clear();
    else
        *first = save_error();
}
