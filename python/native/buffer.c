/* tensorferry.empty() and the bytes that it returns. */
#include "buffer.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tensorferry.h>
#include <unistd.h>

#include "arguments.h"
#include "dlpack_abi.h"
#include "errors.h"
#include "memory/arena.h"
#include "memory/buffer.h"
#include "parts.h"
#include "plan/plan.h"
#include "types.h"

/* Batches too small for a huge page share an arena, so that each needs no mapping of its own. */
#define COMMON_ARENA_SIZE (32 * FERRY_MIB)

typedef enum memory_origin { ALLOCATED, IN_ARENA, MAPPED } memory_origin;

/* Counted apart from the Python object, so that a DLPack deleter needs no GIL or interpreter. */
typedef struct allocation {
    atomic_size_t users;
    void *data;
    int64_t size;
    int64_t stride;
    memory_origin origin;
    ferry_arena *arena;
} allocation;

typedef struct buffer_object {
    PyObject base;
    allocation *memory;
} buffer_object;

static PyTypeObject *buffer_type;
static ferry_arena *common_arena;

/* One that is not ALLOCATED gets its data later. */
static allocation *allocation_create(uint64_t size, memory_origin origin)
{
    allocation *memory = calloc(1, sizeof *memory);
    if (!memory || (origin == ALLOCATED && ferry_buffer_alloc(size, &memory->data) < 0)) {
        free(memory);
        PyErr_Format(PyExc_MemoryError, "cannot allocate %llu bytes", (unsigned long long)size);
        return NULL;
    }
    atomic_init(&memory->users, 1);
    memory->size = (int64_t)size;
    memory->stride = 1;
    memory->origin = origin;
    return memory;
}

static uint64_t whole_pages(const allocation *memory)
{
    return ferry_align_up((uint64_t)memory->size, (uint64_t)getpagesize());
}

static void allocation_release(allocation *memory)
{
    if (atomic_fetch_sub(&memory->users, 1) > 1)
        return;
    if (memory->origin == ALLOCATED)
        ferry_buffer_free(memory->data, (size_t)memory->size);
    else if (memory->arena)
        ferry_arena_give_back(memory->arena, memory->data, whole_pages(memory));
    else if (memory->data)
        munmap(memory->data, (size_t)memory->size);
    free(memory);
}

static PyObject *buffer_wrap(allocation *memory)
{
    if (!memory)
        return NULL;
    buffer_object *self = (buffer_object *)PyType_GenericAlloc(buffer_type, 0);
    if (self)
        self->memory = memory;
    else
        allocation_release(memory);
    return (PyObject *)self;
}

static PyObject *buffer_create(PyObject *nbytes, memory_origin origin)
{
    uint64_t size;
    if (parse_byte_count(nbytes, "nbytes", &size) < 0)
        return NULL;
    return buffer_wrap(allocation_create(size, origin));
}

PyObject *buffer_adopt_mapping(void *data, size_t size)
{
    allocation *memory = allocation_create(size, MAPPED);
    if (memory)
        memory->data = data;
    else
        munmap(data, size);
    return buffer_wrap(memory);
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords)
{
    static char *names[] = {"nbytes", NULL};
    PyObject *nbytes;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:empty", names, &nbytes))
        return NULL;
    return buffer_create(nbytes, ALLOCATED);
}

static ferry_arena *arena_for(size_t size)
{
    if (size >= FERRY_HUGE_PAGE)
        return ferry_arena_create(size, true);
    if (common_arena && ferry_arena_room(common_arena) >= size)
        return common_arena;
    if (common_arena)
        ferry_arena_close(common_arena);
    common_arena = ferry_arena_create(COMMON_ARENA_SIZE, false);
    return common_arena;
}

static PyObject *allocate_arena(PyObject *Py_UNUSED(module), PyObject *sizes)
{
    PyObject *list = PySequence_List(sizes); /* Each size gives way to its buffer. */
    size_t total = 0;
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        buffer_object *each = (buffer_object *)buffer_create(PyList_GetItem(list, i), IN_ARENA);
        if (!each || PyList_SetItem(list, i, &each->base) < 0)
            Py_CLEAR(list);
        else if (__builtin_add_overflow(total, whole_pages(each->memory), &total))
            total = SIZE_MAX;
    }
    if (!list || !total)
        return list;
    ferry_arena *arena = arena_for(total);
    if (!arena) {
        Py_DECREF(list);
        return PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes", total);
    }
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        allocation *memory = ((buffer_object *)PyList_GetItem(list, i))->memory;
        if (memory->size) {
            memory->arena = arena;
            memory->data = ferry_arena_take(arena, whole_pages(memory));
        }
    }
    if (arena != common_arena)
        ferry_arena_close(arena);
    return list;
}

static PyObject *buffer_offer_pages(buffer_object *self, PyObject *Py_UNUSED(args))
{
    if (self->memory->arena) /* If the kernel refuses, they only stay. */
        madvise(self->memory->data, whole_pages(self->memory), MADV_FREE);
    return Py_NewRef(Py_None);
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
    allocation *duplicate = allocation_create(size, ALLOCATED);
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
    {"_offer_pages", AS_METHOD(buffer_offer_pages), METH_NOARGS,
     "Let the kernel take an arena buffer's pages if it runs short, until they are next written."},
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

static PyMethodDef functions[] = {
    {"empty", AS_METHOD(empty), METH_VARARGS | METH_KEYWORDS,
     "empty(nbytes)\n--\n\n"
     "Allocate uninitialized bytes that reach the device without a copy.\n\n"
     "The result has the buffer protocol and DLPack, and is freed with its last view."},
    {"allocate_arena", allocate_arena, METH_O,
     "allocate_arena(sizes, /)\n--\n\n"
     "A page-aligned buffer of each size, side by side in one mapping. Each is freed by itself."},
    {0},
};

int buffer_add_to_module(PyObject *module)
{
    buffer_type =
        add_type(module, "tensorferry._native.Buffer", sizeof(buffer_object), buffer_slots);
    if (!buffer_type ||
        PyModule_AddIntConstant(module, "SMALLEST_ZERO_COPY", FERRY_SMALLEST_ZERO_COPY) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
