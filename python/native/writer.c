/* The stream under tensorferry.Writer. */
#include "parts.h"

#include <errno.h>
#include <unistd.h>

#include "arguments.h"
#include "borrow.h"
#include "engine.h"
#include "errors.h"
#include "saving.h"
#include "types.h"
#include "waiting.h"

/* Below this, giving up the GIL costs more than the copy. */
enum { WORTH_RELEASING_GIL = 1 << 18 };

typedef struct stream_object {
    PyObject base;
    ferry_writer *handle;
    ferry_writer_options options;
    PyObject *path;
    /* A write is several calls to the library, with signal handlers run between them. */
    PyThread_type_lock turn;
    unsigned long turn_holder;
    pid_t opener;
    bool closed;
} stream_object;

static int wait_for_lock(void *lock, int64_t timeout_ns)
{
    PyLockStatus status = PyThread_acquire_lock_timed(lock, timeout_ns / 1000, 0);
    return status == PY_LOCK_ACQUIRED ? 0 : -ETIMEDOUT;
}

static int take_turn(stream_object *self)
{
    const unsigned long thread = PyThread_get_thread_ident();
    if (!PyThread_acquire_lock(self->turn, NOWAIT_LOCK)) {
        if (self->opener != getpid()) {
            PyErr_Format(PyExc_ValueError, "%R: the writer was opened before fork", self->path);
            return -1;
        }
        if (self->turn_holder == thread) {
            PyErr_Format(PyExc_RuntimeError, "reentrant call on the writer of %R", self->path);
            return -1;
        }
        if (wait_interruptibly(wait_for_lock, self->turn, FERRY_FOREVER) != 0)
            return -1;
    }
    self->turn_holder = thread;
    return 0;
}

static void end_turn(stream_object *self)
{
    self->turn_holder = 0;
    PyThread_release_lock(self->turn);
}

static void abort_stream(stream_object *self)
{
    PyThreadState *thread = PyEval_SaveThread();
    ferry_writer_abort(self->handle);
    PyEval_RestoreThread(thread);
}

/* Turn a result into an exception. A write that stopped part-way must never be published. */
static int conclude(stream_object *self, int rc)
{
    if (rc == WAIT_INTERRUPTED)
        abort_stream(self);
    else if (rc < 0)
        raise_last_error(self->path);
    return rc == 0 ? 0 : -1;
}

/* ---- Opening ---- */

static int open_handle(ferry_engine *engine, const char *path, void *object)
{
    stream_object *self = object;
    return ferry_writer_open(engine, path, &self->options, &self->handle);
}

static int warn(stream_object *self, bool may_raise)
{
    ferry_save_info info = {.struct_size = sizeof info};
    if (self->opener == getpid())
        (void)ferry_writer_get_save_info(self->handle, &info);
    return warn_if_not_atomic(self->path, &info, may_raise);
}

static PyObject *stream_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    ferry_writer_options options = {.struct_size = sizeof options};
    PyObject *path, *atomic, *buffer_size, *engine;
    int durable, follow, buffers;
    if (!PyArg_ParseTuple(args, "OpOpOiO:Stream", &path, &durable, &atomic, &follow, &buffer_size,
                          &buffers, &engine) ||
        parse_save_flags(durable, atomic, follow, &options.flags) < 0 ||
        parse_byte_count(buffer_size, "buffer_size", &options.buffer_size) < 0)
        return NULL;
    options.buffers = (uint32_t)buffers;

    stream_object *self = (stream_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->path = Py_NewRef(path);
    self->options = options;
    self->opener = getpid();
    self->turn = PyThread_allocate_lock();
    if (!self->turn)
        PyErr_NoMemory();
    else if (engine_open_path(engine, path, open_handle, self) == 0 && warn(self, false) == 0)
        return &self->base;
    self->closed = true;
    Py_DECREF(&self->base);
    return NULL;
}

/* ---- Writing ---- */

typedef struct unwritten {
    ferry_writer *writer;
    const char *data;
    size_t size;
} unwritten;

static int write_some(void *subject, int64_t timeout_ns)
{
    unwritten *rest = subject;
    /* The first look is made with the GIL. */
    if (timeout_ns == 0 && rest->size >= WORTH_RELEASING_GIL)
        return -ETIMEDOUT;
    size_t taken;
    int rc = ferry_writer_write_some(rest->writer, rest->data, rest->size, timeout_ns, &taken);
    rest->data += taken;
    rest->size -= taken;
    return rc;
}

static int write_plain(stream_object *self, const ferry_segment *segment)
{
    unwritten rest = {self->handle, segment->size ? segment->data : "", segment->size};
    return conclude(self, wait_interruptibly(write_some, &rest, FERRY_FOREVER));
}

/* Only the engine can read memory that has a layout: it may not even be on the host. */
static int write_through_engine(stream_object *self, const ferry_segment *segment)
{
    ferry_request *request;
    int rc = WITHOUT_GIL(ferry_writer_submit(self->handle, segment, &request));
    if (rc == 0)
        rc = wait_for_request(request, FERRY_FOREVER);
    rc = conclude(self, rc);
    ferry_request_free(request);
    return rc;
}

static int write_in_turn(stream_object *self, const ferry_segment *segment)
{
    if (take_turn(self) < 0)
        return -1;
    int rc = -1;
    if (self->closed)
        PyErr_Format(PyExc_ValueError, "I/O operation on closed file %R", self->path);
    else
        rc = segment->layout ? write_through_engine(self, segment) : write_plain(self, segment);
    end_turn(self);
    return rc;
}

static PyObject *stream_write(stream_object *self, PyObject *source)
{
    struct loan loan = {0};
    ferry_segment segment = {0};
    bool written =
        borrow_memory(source, false, &loan, &segment) == 0 && write_in_turn(self, &segment) == 0;
    segment_free_layout(&segment);
    loans_end(&loan, 1);
    return written ? PyLong_FromSize_t(segment.size) : NULL;
}

/* ---- Closing ---- */

static int drain(void *writer, int64_t timeout_ns)
{
    return ferry_writer_drain(writer, timeout_ns);
}

static int publish(stream_object *self)
{
    /* The close repeats any failure, but can't be interrupted. */
    int rc = wait_interruptibly(drain, self->handle, FERRY_FOREVER);
    if (rc != WAIT_INTERRUPTED)
        rc = WITHOUT_GIL(ferry_writer_close(self->handle));
    return conclude(self, rc);
}

static PyObject *end_stream(stream_object *self, bool keep)
{
    if (take_turn(self) < 0)
        return NULL;
    int rc = 0;
    const bool publishes = keep && !self->closed;
    if (!keep)
        abort_stream(self);
    else if (publishes)
        rc = publish(self);
    self->closed = true;
    end_turn(self);
    return rc < 0 || (publishes && warn(self, true) < 0) ? NULL : Py_NewRef(Py_None);
}

static PyObject *stream_close(stream_object *self, PyObject *Py_UNUSED(args))
{
    return end_stream(self, true);
}

static PyObject *stream_discard(stream_object *self, PyObject *Py_UNUSED(args))
{
    return end_stream(self, false);
}

static void stream_dealloc(stream_object *self)
{
    if (self->handle && !self->closed && self->opener == getpid()) {
        saved_error pending = save_error();
        if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                             "%R was not saved, because its Writer was never closed",
                             self->path) < 0)
            PyErr_WriteUnraisable(self->path);
        restore_error(pending);
    }
    PyThreadState *thread = PyEval_SaveThread();
    ferry_writer_free(self->handle);
    PyEval_RestoreThread(thread);
    if (self->turn)
        PyThread_free_lock(self->turn);
    Py_DECREF(self->path);
    free_instance(&self->base);
}

/* ---- The type ---- */

static PyObject *stream_get_closed(PyObject *self, void *Py_UNUSED(context))
{
    return PyBool_FromLong(((stream_object *)self)->closed);
}

static PyObject *stream_get_size(PyObject *self, void *Py_UNUSED(context))
{
    return PyLong_FromUnsignedLongLong(ferry_writer_size(((stream_object *)self)->handle));
}

static PyGetSetDef stream_attributes[] = {
    {"closed", stream_get_closed, NULL, NULL, NULL},
    {"size", stream_get_size, NULL, NULL, NULL},
    {0},
};

static PyMethodDef stream_methods[] = {
    {"write", AS_METHOD(stream_write), METH_O, NULL},
    {"close", AS_METHOD(stream_close), METH_NOARGS, NULL},
    {"discard", AS_METHOD(stream_discard), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot stream_slots[] = {
    {Py_tp_doc, "Stream(path, durable, atomic, follow, buffer_size, buffers, engine, /)\n--\n\n"
                "A ferry_writer. Zero picks the default size or count."},
    {Py_tp_new, stream_new},
    {Py_tp_dealloc, stream_dealloc},
    {Py_tp_methods, stream_methods},
    {Py_tp_getset, stream_attributes},
    {0},
};

int writer_add_to_module(PyObject *module)
{
    return add_type(module, "tensorferry._native.Stream", sizeof(stream_object), stream_slots) ? 0
                                                                                               : -1;
}
