#include "writer.h"

int writer_add_to_module(PyObject *Py_UNUSED(module))
{
    return 0;
}
