#include "adamw.h"

int adamw_add_to_module(PyObject *Py_UNUSED(module))
{
    return 0;
}
