/* A with block whose end no signal handler can skip or interrupt. */
#include "parts.h"

#include "errors.h"
#include "types.h"

typedef struct guard_object {
    PyObject base;
    PyObject *steps; /* A tuple. */
    PyObject *then;
    Py_ssize_t begun;
} guard_object;

static PyObject *guard_new(PyTypeObject *type, PyObject *steps, PyObject *keywords)
{
    static char *names[] = {"then", NULL};
    PyObject *then = Py_None, *nothing = PyTuple_New(0);
    const int parsed =
        nothing && PyArg_ParseTupleAndKeywords(nothing, keywords, "|$O:Guard", names, &then);
    Py_XDECREF(nothing);
    if (!parsed)
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(steps); i++) {
        PyObject *step = PyTuple_GetItem(steps, i);
        if (!PyTuple_Check(step) || PyTuple_Size(step) < 2 || PyTuple_Size(step) > 3)
            return raise_wrong_type("expected (begin, end) or (set, during, after)", step);
    }
    guard_object *self = (guard_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->steps = Py_NewRef(steps);
    self->then = Py_NewRef(then);
    return &self->base;
}

/* argument may be NULL, for none. */
static int call(PyObject *function, PyObject *argument)
{
    PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
    const int rc = result ? 0 : -1;
    Py_XDECREF(result);
    return rc;
}

enum half { BEGIN, END };

static int take(PyObject *step, enum half half)
{
    return PyTuple_Size(step) == 2
               ? call(PyTuple_GetItem(step, half), NULL)
               : call(PyTuple_GetItem(step, 0), PyTuple_GetItem(step, 1 + half));
}

/* Gives -1 if an exception is set: that of the last end to fail, or else the caller's own. */
static int end_all(guard_object *self)
{
    saved_error last = save_error();
    while (self->begun > 0) {
        if (take(PyTuple_GetItem(self->steps, --self->begun), END) < 0) {
            const saved_error earlier = last;
            last = save_error();
            discard_error(earlier);
        }
    }
    restore_error(last);
    return last.type ? -1 : 0;
}

static PyObject *guard_enter(guard_object *self, PyObject *Py_UNUSED(args))
{
    for (; self->begun < PyTuple_Size(self->steps); self->begun++) {
        if (take(PyTuple_GetItem(self->steps, self->begun), BEGIN) < 0) {
            end_all(self);
            return NULL;
        }
    }
    return Py_NewRef(Py_None);
}

static PyObject *guard_exit(guard_object *self, PyObject *args)
{
    PyObject *type, *value, *traceback;
    if (!PyArg_UnpackTuple(args, "__exit__", 3, 3, &type, &value, &traceback) ||
        end_all(self) < 0 ||
        (type == Py_None && self->then != Py_None && call(self->then, NULL) < 0))
        return NULL;
    return Py_NewRef(Py_None);
}

/* An exception can come between a block's last line and __exit__. Unwinding then gets here. */
static void guard_dealloc(guard_object *self)
{
    saved_error pending = save_error();
    if (end_all(self) < 0)
        PyErr_WriteUnraisable(NULL);
    Py_DECREF(self->steps);
    Py_DECREF(self->then);
    restore_error(pending);
    free_instance(&self->base);
}

static PyMethodDef guard_methods[] = {
    {"__enter__", (PyCFunction)guard_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)guard_exit, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot guard_slots[] = {
    {Py_tp_doc, "Guard(*steps, then=None)\n--\n\n"
                "Begins each step before a with block, and ends them after it, in reverse.\n"
                "If the block raised nothing, then() follows.\n\n"
                "A step is (begin, end), or (set, during, after) for set(during) and set(after).\n"
                "Python code can be interrupted anywhere, so its functions must be written in C,\n"
                "and only the with statement may refer to the guard."},
    {Py_tp_new, guard_new},
    {Py_tp_dealloc, guard_dealloc},
    {Py_tp_methods, guard_methods},
    {0},
};

int guard_add_to_module(PyObject *module)
{
    return add_type(module, "tensorferry._native.Guard", sizeof(guard_object), guard_slots) ? 0
                                                                                            : -1;
}
