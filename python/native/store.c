#include "store.h"

int store_add_to_module(PyObject *Py_UNUSED(module))
{
    return 0;
}
