#include "buffer.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <tensorferry.h>

#include "arguments.h"
#include "dlpack_abi.h"
#include "errors.h"
#include "types.h"

/* Counted apart from the Python object, so that a DLPack deleter needs no GIL or interpreter. */
typedef struct allocation {
    atomic_size_t users;
    void *data;
    int64_t size;
    int64_t stride;
} allocation;

typedef struct buffer_object {
    PyObject base;
    allocation *memory;
} buffer_object;

static PyTypeObject *buffer_type;

static allocation *allocation_create(uint64_t size)
{
    allocation *memory = malloc(sizeof *memory);
    if (!memory || ferry_buffer_alloc(size, &memory->data) < 0) {
        free(memory);
        PyErr_Format(PyExc_MemoryError, "cannot allocate %llu bytes", (unsigned long long)size);
        return NULL;
    }
    atomic_init(&memory->users, 1);
    memory->size = (int64_t)size;
    memory->stride = 1;
    return memory;
}

static void allocation_release(allocation *memory)
{
    if (atomic_fetch_sub(&memory->users, 1) > 1)
        return;
    ferry_buffer_free(memory->data, (size_t)memory->size);
    free(memory);
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords)
{
    static char *names[] = {"nbytes", NULL};
    PyObject *nbytes;
    uint64_t size;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:empty", names, &nbytes) ||
        parse_byte_count(nbytes, "nbytes", &size) < 0)
        return NULL;
    allocation *memory = allocation_create(size);
    if (!memory)
        return NULL;
    buffer_object *self = (buffer_object *)PyType_GenericAlloc(buffer_type, 0);
    if (self)
        self->memory = memory;
    else
        allocation_release(memory);
    return (PyObject *)self;
}

static void buffer_dealloc(buffer_object *self)
{
    allocation_release(self->memory);
    free_instance(&self->base);
}

static int buffer_get_view(buffer_object *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, &self->base, self->memory->data, self->memory->size, 0, flags);
}

static Py_ssize_t buffer_length(buffer_object *self)
{
    return self->memory->size;
}

static PyObject *buffer_get_item(PyObject *self, PyObject *key)
{
    PyObject *view = PyMemoryView_FromObject(self);
    PyObject *item = view ? PyObject_GetItem(view, key) : NULL;
    Py_XDECREF(view);
    return item;
}

static int buffer_set_item(PyObject *self, PyObject *key, PyObject *value)
{
    PyObject *view = PyMemoryView_FromObject(self);
    if (!view)
        return -1;
    int rc = value ? PyObject_SetItem(view, key, value) : PyObject_DelItem(view, key);
    Py_DECREF(view);
    return rc;
}

static PyObject *buffer_repr(buffer_object *self)
{
    return PyUnicode_FromFormat("<tensorferry buffer of %zd bytes>", buffer_length(self));
}

static void delete_legacy(dlpack_legacy *managed)
{
    allocation_release(managed->context);
    free(managed);
}

static void delete_versioned(dlpack_versioned *managed)
{
    allocation_release(managed->context);
    free(managed);
}

/* A consumer renames the capsule when it takes over. */
static void delete_if_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, DLPACK_LEGACY_NAME))
        delete_legacy(PyCapsule_GetPointer(capsule, DLPACK_LEGACY_NAME));
    else if (PyCapsule_IsValid(capsule, DLPACK_VERSIONED_NAME))
        delete_versioned(PyCapsule_GetPointer(capsule, DLPACK_VERSIONED_NAME));
}

static PyObject *export_allocation(allocation *memory, bool versioned, uint64_t flags)
{
    dlpack_tensor tensor = {.data = memory->data,
                            .device_type = DLPACK_CPU,
                            .dimensions = 1,
                            .type_code = DLPACK_UNSIGNED,
                            .type_bits = 8,
                            .type_lanes = 1,
                            .shape = &memory->size,
                            .strides = &memory->stride};
    union {
        dlpack_legacy legacy;
        dlpack_versioned versioned;
    } *managed = malloc(sizeof *managed);
    if (!managed)
        return PyErr_NoMemory();
    if (versioned)
        managed->versioned =
            (dlpack_versioned){DLPACK_MAJOR_VERSION, 0, memory, delete_versioned, flags, tensor};
    else
        managed->legacy = (dlpack_legacy){tensor, memory, delete_legacy};

    const char *name = versioned ? DLPACK_VERSIONED_NAME : DLPACK_LEGACY_NAME;
    PyObject *capsule = PyCapsule_New(managed, name, delete_if_unused);
    if (capsule)
        atomic_fetch_add(&memory->users, 1);
    else
        free(managed);
    return capsule;
}

static PyObject *buffer_dlpack(buffer_object *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *max_version = Py_None, *device = Py_None;
    int copy = 0, major = 0, minor = 0, device_type = DLPACK_CPU, device_id = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOp:__dlpack__", names, &stream,
                                     &max_version, &device, &copy) ||
        (max_version != Py_None && !PyArg_Parse(max_version, "(ii)", &major, &minor)) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &device_type, &device_id)))
        return NULL;
    if (device_type != DLPACK_CPU)
        return PyErr_Format(PyExc_BufferError, "cannot export to DLPack device %R", device);

    bool versioned = major >= DLPACK_MAJOR_VERSION;
    if (!copy)
        return export_allocation(self->memory, versioned, 0);
    size_t size = (size_t)self->memory->size;
    allocation *duplicate = allocation_create(size);
    if (!duplicate)
        return NULL;
    memcpy(duplicate->data, self->memory->data, size);
    PyObject *capsule = export_allocation(duplicate, versioned, DLPACK_IS_COPIED);
    allocation_release(duplicate);
    return capsule;
}

static PyObject *buffer_dlpack_device(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args))
{
    return Py_BuildValue("(ii)", DLPACK_CPU, 0);
}

static PyMethodDef buffer_methods[] = {
    {"__dlpack__", AS_METHOD(buffer_dlpack), METH_VARARGS | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "Export the bytes as a one-dimensional uint8 tensor."},
    {"__dlpack_device__", buffer_dlpack_device, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot buffer_slots[] = {
    {Py_tp_doc, "Page-aligned bytes from empty(). Indexing and slicing act as on a memoryview."},
    {Py_tp_dealloc, buffer_dealloc},
    {Py_tp_repr, buffer_repr},
    {Py_tp_methods, buffer_methods},
    {Py_bf_getbuffer, buffer_get_view},
    {Py_mp_length, buffer_length},
    {Py_mp_subscript, buffer_get_item},
    {Py_mp_ass_subscript, buffer_set_item},
    {0},
};

static PyType_Spec buffer_spec = {
    .name = "tensorferry._native.Buffer",
    .basicsize = sizeof(buffer_object),
    .flags = FINAL_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = buffer_slots,
};

static PyMethodDef functions[] = {
    {"empty", AS_METHOD(empty), METH_VARARGS | METH_KEYWORDS,
     "empty(nbytes)\n--\n\n"
     "Allocate uninitialized bytes that reach the device without a copy.\n\n"
     "The result has the buffer protocol and DLPack, and is freed with its last view."},
    {0},
};

int buffer_add_to_module(PyObject *module)
{
    buffer_type = add_type(module, &buffer_spec);
    return buffer_type ? PyModule_AddFunctions(module, functions) : -1;
}
