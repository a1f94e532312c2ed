/* What the extension's types have in common. None can be subclassed or be part of a cycle. */
#ifndef NATIVE_TYPES_H
#define NATIVE_TYPES_H

#include <Python.h>

/* The type lives as long as the process. NULL with an exception set on failure. */
static inline PyTypeObject *add_type(PyObject *module, const char *name, int size,
                                     PyType_Slot *slots)
{
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, slots};
    /* Without a constructor of its own, it would inherit one that leaves it zeroed. */
    while (slots->slot && slots->slot != Py_tp_new)
        slots++;
    if (!slots->slot)
        spec.flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION;
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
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
