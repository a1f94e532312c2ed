/* The checkpoint writer under save_file, TensorWriter and convert. */
#include "parts.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "arguments.h"
#include "base/error.h"
#include "borrow.h"
#include "checkpoint/write/writer.h"
#include "engine.h"
#include "errors.h"
#include "saving.h"
#include "types.h"
#include "waiting.h"

typedef struct writer_object {
    PyObject base;
    ferry_checkpoint_writer *handle; /* NULL once it has ended. */
    PyObject *path;
    pid_t opener; /* Set only if it is the program's to close. */
    bool is_busy;
} writer_object;

/* The text lasts as long as the object. */
static int borrow_text(PyObject *object, ferry_text *text)
{
    Py_ssize_t size = 0;
    text->data = PyUnicode_AsUTF8AndSize(object, &size);
    text->size = (size_t)size;
    if (text->data)
        return 0;
    if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "names and metadata must be valid Unicode, unlike %.300R",
                     object);
    }
    return -1;
}

static int check_idle(const writer_object *self)
{
    if (self->is_busy)
        PyErr_Format(PyExc_RuntimeError, "the writer of %R is in another call", self->path);
    else if (!self->handle)
        PyErr_Format(PyExc_ValueError, "the writer of %R is closed, or has failed", self->path);
    else
        return 0;
    return -1;
}

static void free_handle(writer_object *self)
{
    ferry_checkpoint_writer *handle = self->handle;
    self->handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    ferry_checkpoint_writer_free(handle);
    PyEval_RestoreThread(thread);
}

/* ---- Opening ---- */

typedef struct opening {
    ferry_checkpoint_write_options options;
    int is_open_ended;
    ferry_checkpoint_writer **handle;
} opening;

static int open_handle(ferry_engine *engine, const char *path, void *context)
{
    const opening *how = context;
    return (how->is_open_ended ? ferry_checkpoint_writer_open : ferry_checkpoint_writer_create)(
        engine, path, &how->options, how->handle);
}

/* pairs is None, or a tuple of pairs of str. */
static int open_with(writer_object *self, opening *how, PyObject *pairs)
{
    const Py_ssize_t count = pairs == Py_None ? 0 : PyTuple_Size(pairs);
    if (count < 0)
        return -1;
    ferry_metadata *metadata = PyMem_Calloc((size_t)count + 1, sizeof *metadata);
    if (!metadata) {
        PyErr_NoMemory();
        return -1;
    }
    int rc = 0;
    for (Py_ssize_t i = 0; rc == 0 && i < count; i++) {
        PyObject *key, *value;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "UU", &key, &value) ||
            borrow_text(key, &metadata[i].key) < 0 || borrow_text(value, &metadata[i].value) < 0)
            rc = -1;
    }
    how->options.metadata = pairs == Py_None ? NULL : metadata;
    how->options.metadata_count = (size_t)count;
    how->handle = &self->handle;
    if (rc == 0)
        rc = engine_open_path(Py_None, self->path, open_handle, how);
    PyMem_Free(metadata);
    return rc;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    opening how = {.options.struct_size = sizeof how.options};
    PyObject *path, *pairs, *max_shard_size, *atomic;
    int follow;
    if (!PyArg_ParseTuple(args, "OOOOpp:CheckpointWriter", &path, &pairs, &max_shard_size, &atomic,
                          &follow, &how.is_open_ended) ||
        parse_save_flags(true, atomic, follow, &how.options.flags) < 0 ||
        parse_byte_count(max_shard_size, "max_shard_size", &how.options.max_shard_size) < 0)
        return NULL;
    writer_object *self = (writer_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->opener = how.is_open_ended ? getpid() : 0;
    self->path = PyOS_FSPath(path);
    if (self->path && open_with(self, &how, pairs) == 0)
        return &self->base;
    Py_DECREF(&self->base);
    return NULL;
}

/* ---- Declaring ---- */

static int parse_shape(PyObject *name, PyObject *sizes, int64_t *shape, size_t *dimensions)
{
    const Py_ssize_t count = PySequence_Size(sizes);
    if (count > FERRY_MAX_DIMENSIONS)
        PyErr_Format(PyExc_ValueError, "tensor %R has more than %d dimensions", name,
                     FERRY_MAX_DIMENSIONS);
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < count; i++) {
        PyObject *size = PySequence_GetItem(sizes, i);
        shape[i] = size ? PyLong_AsLongLong(size) : 0;
        Py_XDECREF(size);
    }
    *dimensions = (size_t)count;
    return PyErr_Occurred() ? -1 : 0;
}

static int declare(writer_object *self, PyObject *name, const char *dtype, PyObject *sizes)
{
    int64_t shape[FERRY_MAX_DIMENSIONS];
    ferry_tensor tensor = {.dtype = dtype, .shape = shape};
    if (!PyUnicode_Check(name)) {
        raise_wrong_type("a tensor's name must be a str", name);
        return -1;
    }
    if (borrow_text(name, &tensor.name) < 0 ||
        parse_shape(name, sizes, shape, &tensor.dimensions) < 0 || check_idle(self) < 0)
        return -1;
    if (ferry_checkpoint_writer_declare(self->handle, &tensor, 1) == 0)
        return 0;
    raise_last_error(self->path);
    return -1;
}

static PyObject *writer_declare(writer_object *self, PyObject *args)
{
    PyObject *name, *sizes;
    const char *dtype;
    return PyArg_ParseTuple(args, "OsO:declare", &name, &dtype, &sizes) &&
                   declare(self, name, dtype, sizes) == 0
               ? Py_NewRef(Py_None)
               : NULL;
}

/* ---- Writing. The library runs without the GIL, and its hooks take it back. ---- */

typedef struct call {
    const writer_object *writer;
    PyObject *produce, *advance;
    PyThreadState *thread;
    bool has_warned;
} call;

static ferry_save_info save_info(const writer_object *self)
{
    ferry_save_info info = {.struct_size = sizeof info};
    (void)ferry_checkpoint_writer_get_save_info(self->handle, &info);
    return info;
}

/* The first hook after a file is opened in place is the time to warn. Gives 0, or raises. */
static int begin_hook(call *this)
{
    PyEval_RestoreThread(this->thread);
    const ferry_save_info info = save_info(this->writer);
    if (!info.obstacle || this->has_warned)
        return 0;
    this->has_warned = true;
    return warn_if_not_atomic(this->writer->path, &info, false);
}

static int end_hook(call *this)
{
    const bool has_raised = PyErr_Occurred();
    this->thread = PyEval_SaveThread();
    return has_raised ? ferry_system_error(-ECANCELED, NULL, "the save was stopped") : 0;
}

static int poll_hook(void *context, uint64_t bytes)
{
    call *this = context;
    if (begin_hook(this) == 0 && PyErr_CheckSignals() == 0 && this->advance != Py_None)
        Py_XDECREF(PyObject_CallFunction(this->advance, "K", (unsigned long long)bytes));
    return end_hook(this);
}

/* A failure of the library is raised at once: ending a loan can run code that fails anew. */
static void put_batch(call *this, ferry_sink *sink, PyObject *batch)
{
    const size_t count = (size_t)PyTuple_Size(batch);
    struct loan *loans = PyMem_Calloc(count, sizeof *loans);
    ferry_segment *segments = PyMem_Calloc(count, sizeof *segments);
    size_t borrowed = 0;
    int rc = loans && segments ? 0 : -1;
    if (rc < 0)
        PyErr_NoMemory();
    for (; rc == 0 && borrowed < count; borrowed++)
        rc = borrow_memory(PyTuple_GetItem(batch, (Py_ssize_t)borrowed), false, &loans[borrowed],
                           &segments[borrowed]);
    if (rc == 0) {
        this->thread = PyEval_SaveThread();
        rc = ferry_sink_put(sink, segments, count);
        PyEval_RestoreThread(this->thread);
    }
    if (rc == -EAGAIN && ferry_last_error()->kind == FERRY_ERROR_ARGUMENT)
        PyErr_Format(PyExc_RuntimeError,
                     "%s; leave it alone until the save returns, or use async_save",
                     ferry_last_error()->message);
    else if (rc < 0 && !PyErr_Occurred())
        raise_last_error(this->writer->path);
    for (size_t i = 0; i < borrowed; i++)
        segment_free_layout(&segments[i]);
    loans_end(loans, borrowed);
    PyMem_Free(segments);
    PyMem_Free(loans);
}

static PyObject *batches_of(const call *this, ferry_item *const *items, size_t count)
{
    PyObject *numbers = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; numbers && i < count; i++) {
        PyObject *number = PyLong_FromSize_t(items[i]->number);
        if (!number || PyList_SetItem(numbers, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(numbers);
    }
    PyObject *batches = numbers ? PyObject_CallFunctionObjArgs(this->produce, numbers, NULL) : NULL;
    PyObject *iterator = batches ? PyObject_GetIter(batches) : NULL;
    Py_XDECREF(batches);
    Py_XDECREF(numbers);
    return iterator;
}

static int produce_hook(void *context, ferry_item *const *items, size_t count, ferry_sink *sink)
{
    call *this = context;
    PyObject *batches = begin_hook(this) == 0 ? batches_of(this, items, count) : NULL;
    for (PyObject *each; !PyErr_Occurred() && (each = PyIter_Next(batches));) {
        PyObject *batch = PySequence_Tuple(each);
        Py_DECREF(each);
        if (batch)
            put_batch(this, sink, batch);
        Py_XDECREF(batch);
    }
    saved_error pending = save_error();
    Py_XDECREF(batches);
    restore_error(pending);
    return end_hook(this);
}

static PyObject *write_declared(writer_object *self, PyObject *produce, PyObject *advance,
                                bool is_last)
{
    call this = {.writer = self, .produce = produce, .advance = advance};
    const ferry_feed feed = {&this, produce_hook, poll_hook, &this};
    self->is_busy = true;
    this.thread = PyEval_SaveThread();
    const int rc = ferry_checkpoint_writer_feed(self->handle, &feed, is_last);
    PyEval_RestoreThread(this.thread);
    self->is_busy = false;
    if (rc < 0 && !PyErr_Occurred())
        raise_last_error(self->path);
    if (rc == 0 && !is_last)
        return Py_NewRef(Py_None);
    const ferry_save_info info = save_info(self);
    free_handle(self);
    return rc < 0 || warn_if_not_atomic(self->path, &info, true) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *writer_add(writer_object *self, PyObject *args)
{
    PyObject *name, *sizes, *produce;
    const char *dtype;
    return PyArg_ParseTuple(args, "OsOO:add", &name, &dtype, &sizes, &produce) &&
                   declare(self, name, dtype, sizes) == 0
               ? write_declared(self, produce, Py_None, false)
               : NULL;
}

static PyObject *writer_close(writer_object *self, PyObject *args)
{
    PyObject *produce, *advance;
    return PyArg_ParseTuple(args, "OO:close", &produce, &advance) && check_idle(self) == 0
               ? write_declared(self, produce, advance, true)
               : NULL;
}

static PyObject *writer_discard(writer_object *self, PyObject *Py_UNUSED(args))
{
    if (self->is_busy && check_idle(self) < 0)
        return NULL;
    free_handle(self);
    return Py_NewRef(Py_None);
}

static void writer_dealloc(writer_object *self)
{
    if (self->handle && self->opener == getpid()) {
        saved_error pending = save_error();
        if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                             "%R was not saved, because its TensorWriter was never closed",
                             self->path) < 0)
            PyErr_WriteUnraisable(self->path);
        restore_error(pending);
    }
    free_handle(self);
    Py_XDECREF(self->path);
    free_instance(&self->base);
}

static PyMethodDef writer_methods[] = {
    {"declare", AS_METHOD(writer_declare), METH_VARARGS,
     "declare($self, name, dtype, shape, /)\n--\n\n"
     "Add a tensor, whose number is how many came before it. A refusal changes nothing."},
    {"add", AS_METHOD(writer_add), METH_VARARGS,
     "add($self, name, dtype, shape, produce, /)\n--\n\n"
     "Declare a tensor and write it, with no signal handler in between."},
    {"close", AS_METHOD(writer_close), METH_VARARGS,
     "close($self, produce, advance, /)\n--\n\n"
     "Write the tensors that have only been declared, and publish.\n\n"
     "produce(numbers) gives their bytes in batches. advance(size) hears of progress."},
    {"discard", AS_METHOD(writer_discard), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot writer_slots[] = {
    {Py_tp_doc,
     "CheckpointWriter(path, metadata, max_shard_size, atomic, follow, is_open_ended, /)\n--\n\n"
     "A ferry_checkpoint_writer. It is thrown away if it fails or is dropped."},
    {Py_tp_new, writer_new},
    {Py_tp_dealloc, writer_dealloc},
    {Py_tp_methods, writer_methods},
    {0},
};

int checkpoint_writer_add_to_module(PyObject *module)
{
    return add_type(module, "tensorferry._native.CheckpointWriter", sizeof(writer_object),
                    writer_slots)
               ? 0
               : -1;
}
