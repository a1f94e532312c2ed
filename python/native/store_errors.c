#include "store_errors.h"

#include <tensorferry.h>

#include "errors.h"

PyObject *store_raise_last_error(void)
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
