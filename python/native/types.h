/* What the extension's types have in common. None can be subclassed or be part of a cycle. */
#ifndef NATIVE_TYPES_H
#define NATIVE_TYPES_H

#include <Python.h>

#define FINAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)

/* The type lives as long as the process. NULL with an exception set on failure. */
static inline PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (type && PyModule_AddType(module, type) < 0)
        Py_CLEAR(type);
    return type;
}

/* The last step of a tp_dealloc. */
static inline void free_instance(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

#endif
