#include "arguments.h"

#include <tensorferry.h>

#include "errors.h"

static const long long MAX_BYTE_COUNT = 1LL << 62;
static const double A_CENTURY_S = 3.2e9;

int parse_byte_count(PyObject *object, const char *name, uint64_t *bytes)
{
    if (!PyIndex_Check(object) || PyBool_Check(object)) {
        char expectation[64];
        PyOS_snprintf(expectation, sizeof expectation, "%s must be an integer", name);
        raise_wrong_type(expectation, object);
        return -1;
    }
    int overflow = 0;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred())
        return -1;
    if (overflow || value < 0 || value > MAX_BYTE_COUNT) {
        PyErr_Format(PyExc_ValueError, "%s must be between 0 and 2**62, not %S", name, object);
        return -1;
    }
    *bytes = (uint64_t)value;
    return 0;
}

int parse_timeout(PyObject *object, int64_t *timeout_ns)
{
    *timeout_ns = FERRY_FOREVER;
    if (object == Py_None)
        return 0;
    double seconds = PyFloat_AsDouble(object);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return -1;
    PyErr_Clear();
    if (!(seconds >= 0)) {
        PyErr_Format(PyExc_ValueError, "timeout must be None or seconds from 0 up, not %S", object);
        return -1;
    }
    if (seconds < A_CENTURY_S)
        *timeout_ns = (int64_t)(seconds * 1e9);
    return 0;
}
