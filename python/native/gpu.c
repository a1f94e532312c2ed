/* Registering GPU memory. */
#include "parts.h"

#include <unistd.h>

#include "arguments.h"
#include "borrow.h"
#include "errors.h"
#include "types.h"
#include "waiting.h"

typedef struct registration_object {
    PyObject base;
    PyObject *memory;
    struct loan loan; /* Held while registered, so that a registration never goes stale. */
    const void *start;
    bool is_entered;
    pid_t owner;
} registration_object;

static PyObject *registration_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"memory", NULL};
    PyObject *memory;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:registered", names, &memory))
        return NULL;
    registration_object *self = (registration_object *)PyType_GenericAlloc(type, 0);
    if (self)
        self->memory = Py_NewRef(memory);
    return (PyObject *)self;
}

static int check_registrable(const ferry_segment *segment)
{
    const ferry_layout *layout = segment->layout;
    if (!layout || layout->device_type != FERRY_DEVICE_CUDA)
        PyErr_SetString(PyExc_TypeError, "only CUDA memory can be registered");
    else if (layout->dimensions)
        PyErr_SetString(PyExc_ValueError, "only a contiguous tensor can be registered");
    return PyErr_Occurred() ? -1 : 0;
}

static void end_loan(registration_object *self)
{
    loans_end(&self->loan, 1);
    self->start = NULL;
    self->is_entered = false;
}

static PyObject *registration_enter(registration_object *self, PyObject *Py_UNUSED(args))
{
    if (self->is_entered)
        return PyErr_Format(PyExc_ValueError, "the memory is already registered");
    self->is_entered = true;
    ferry_segment segment = {0};
    int rc = borrow_memory(self->memory, false, &self->loan, &segment);
    if (rc == 0)
        rc = check_registrable(&segment);
    segment_free_layout(&segment);
    if (rc == 0 && segment.size) {
        rc = WITHOUT_GIL(ferry_gpu_register(segment.data, segment.size));
        if (rc < 0)
            raise_last_error(NULL);
        self->start = segment.data;
        self->owner = getpid();
    }
    if (rc == 0)
        return Py_NewRef(self->memory);
    end_loan(self);
    return NULL;
}

static int release(registration_object *self)
{
    const void *start = self->owner == getpid() ? self->start : NULL;
    self->start = NULL;
    int rc = WITHOUT_GIL(start ? ferry_gpu_release(start) : 0);
    return rc;
}

static PyObject *registration_exit(registration_object *self, PyObject *Py_UNUSED(args))
{
    PyObject *result = release(self) < 0 ? raise_last_error(NULL) : Py_NewRef(Py_None);
    end_loan(self);
    return result;
}

static void registration_dealloc(registration_object *self)
{
    (void)release(self);
    end_loan(self);
    Py_XDECREF(self->memory);
    free_instance(&self->base);
}

static PyMethodDef registration_methods[] = {
    {"__enter__", AS_METHOD(registration_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(registration_exit), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot registration_slots[] = {
    {Py_tp_doc, "registered(memory)\n--\n\n"
                "A context in which GPUDirect reaches any part of a CUDA tensor without a bounce "
                "buffer."},
    {Py_tp_new, registration_new},
    {Py_tp_dealloc, registration_dealloc},
    {Py_tp_methods, registration_methods},
    {0},
};

int gpu_add_to_module(PyObject *module)
{
    return add_type(module, "tensorferry.registered", sizeof(registration_object),
                    registration_slots)
               ? 0
               : -1;
}
