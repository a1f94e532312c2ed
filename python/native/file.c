#include "file.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "arguments.h"
#include "buffer.h"
#include "engine.h"
#include "engine/api/file.h"
#include "errors.h"
#include "parts.h"
#include "request.h"
#include "saving.h"
#include "types.h"
#include "waiting.h"

typedef struct file_object {
    PyObject base;
    ferry_file *handle; /* NULL once the file is closed and no call is using it. */
    size_t pins;        /* Calls that are using handle, maybe without the GIL. */
    size_t closers;     /* Calls that are waiting to close. New work is refused meanwhile. */
    PyObject *path;
    unsigned flags;
    pid_t opener;
    bool closed;
    ferry_link in_open_files;
    ferry_link transfers;
} file_object;

static PyTypeObject *file_type;
static ferry_link open_files = {&open_files, &open_files};

static bool is_writable(const file_object *self)
{
    return self->flags & (FERRY_OPEN_WRITE | FERRY_OPEN_REPLACE);
}

static bool is_replacement(const file_object *self)
{
    return self->flags & FERRY_OPEN_REPLACE;
}

static int check_open(const file_object *self)
{
    if (!self->closed && self->closers == 0)
        return 0;
    PyErr_Format(PyExc_ValueError, "I/O operation on closed file %R", self->path);
    return -1;
}

static int pin(file_object *self)
{
    if (check_open(self) < 0)
        return -1;
    self->pins++;
    return 0;
}

/* Freeing the handle early lets a closed engine's workers stop while this object lives on. */
static void unpin(file_object *self)
{
    if (--self->pins > 0 || !self->closed)
        return;
    ferry_file *handle = self->handle;
    self->handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    ferry_file_free(handle);
    PyEval_RestoreThread(thread);
}

/* ---- Opening ---- */

static int open_handle(ferry_engine *engine, const char *path, void *object)
{
    file_object *self = object;
    return ferry_file_open(engine, path, self->flags, &self->handle);
}

static PyObject *open_file(PyObject *path, unsigned flags, PyObject *engine)
{
    file_object *self = (file_object *)PyType_GenericAlloc(file_type, 0);
    if (!self)
        return NULL;
    ferry_list_init(&self->in_open_files);
    ferry_list_init(&self->transfers);
    self->flags = flags;
    self->opener = getpid();
    self->path = PyOS_FSPath(path);
    if (!self->path || engine_open_path(engine, self->path, open_handle, self) < 0) {
        Py_DECREF(&self->base);
        return NULL;
    }
    ferry_list_move_to_back(&open_files, &self->in_open_files);
    return &self->base;
}

static PyObject *file_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords)
{
    static char *names[] = {"path", "mode", "create", "engine", NULL};
    PyObject *path, *engine = Py_None;
    const char *mode = "r";
    int create = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|s$pO:File", names, &path, &mode, &create,
                                     &engine))
        return NULL;
    if (strcmp(mode, "w") == 0)
        return open_file(path, FERRY_OPEN_WRITE | FERRY_OPEN_CREATE | FERRY_OPEN_TRUNCATE, engine);
    if (strcmp(mode, "r+") == 0)
        return open_file(path, FERRY_OPEN_WRITE | (create ? FERRY_OPEN_CREATE : 0), engine);
    if (strcmp(mode, "r") != 0)
        return PyErr_Format(PyExc_ValueError, "mode must be 'r', 'w' or 'r+', not '%s'", mode);
    if (create)
        return PyErr_Format(PyExc_ValueError, "create=True needs mode 'r+'");
    return open_file(path, FERRY_OPEN_READ, engine);
}

/* Needs a handle. */
static ferry_save_info save_info(const file_object *self)
{
    ferry_save_info info = {.struct_size = sizeof info};
    if (is_replacement(self))
        (void)ferry_file_get_save_info(self->handle, &info);
    return info;
}

static PyObject *open_replacement(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords)
{
    static char *names[] = {"path", "durable", "atomic", "follow", "engine", NULL};
    PyObject *path, *atomic = Py_None, *engine = Py_None;
    int durable = 1, follow = 0;
    unsigned flags;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|$pOpO:open_replacement", names, &path,
                                     &durable, &atomic, &follow, &engine) ||
        parse_save_flags(durable, atomic, follow, &flags) < 0)
        return NULL;
    file_object *self = (file_object *)open_file(path, FERRY_OPEN_REPLACE | flags, engine);
    if (!self)
        return NULL;
    const ferry_save_info info = save_info(self);
    if (warn_if_not_atomic(self->path, &info, false) == 0)
        return &self->base;
    Py_DECREF(&self->base);
    return NULL;
}

static PyObject *open_discarding(PyObject *Py_UNUSED(module), PyObject *path)
{
    return open_file(path, FERRY_OPEN_REPLACE | FERRY_OPEN_DISCARD, Py_None);
}

static PyObject *open_shared(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *path;
    int cached = 0;
    if (!PyArg_ParseTuple(args, "O|p:open_shared", &path, &cached))
        return NULL;
    return open_file(path, cached ? FERRY_OPEN_CACHED : FERRY_OPEN_SHARED, Py_None);
}

/* ---- Transfers ---- */

static int check_can_start(const file_object *self, bool is_write)
{
    if (check_open(self) < 0)
        return -1;
    if (!is_write || is_writable(self))
        return 0;
    raise_not_writable(self->path);
    return -1;
}

/* offset may be NULL, for 0. */
static int borrow_segment(struct transfer *transfer, size_t index, PyObject *memory,
                          PyObject *offset, ferry_segment *segment)
{
    if (offset && parse_byte_count(offset, "offset", &segment->offset) < 0)
        return -1;
    return transfer_borrow(transfer, index, memory, segment);
}

static int borrow_pair(struct transfer *transfer, size_t index, PyObject *pair,
                       ferry_segment *segment)
{
    if (!(PyTuple_Check(pair) || PyList_Check(pair)) || PySequence_Size(pair) != 2) {
        PyErr_Format(PyExc_TypeError, "item %zu must be a pair of a tensor and an offset", index);
        return -1;
    }
    PyObject *fixed = PySequence_Tuple(pair);
    PyObject *offset = fixed ? PyTuple_GetItem(fixed, 1) : NULL;
    int rc =
        offset ? borrow_segment(transfer, index, PyTuple_GetItem(fixed, 0), offset, segment) : -1;
    Py_XDECREF(fixed);
    return rc;
}

static int borrow_new(struct transfer *transfer, size_t index, PyObject *array, PyObject *offsets,
                      ferry_segment *segment)
{
    PyObject *offset = PyTuple_GetItem(offsets, (Py_ssize_t)index);
    if (!offset || parse_byte_count(offset, "offset", &segment->offset) < 0)
        return -1;
    const int rc = borrow_new_tensor(array, &transfer->loans[index], segment);
    if (rc == 0)
        return transfer_borrow(transfer, index, array, segment);
    transfer->size += segment->size;
    return rc < 0 ? rc : 0;
}

static ferry_transfer_options transfer_options(bool validate)
{
    return (ferry_transfer_options){.struct_size = sizeof(ferry_transfer_options),
                                    .validate = validate ? FERRY_ON : FERRY_OFF};
}

static int submit(file_object *self, struct transfer *transfer, const ferry_segment *segments,
                  size_t count, const ferry_transfer_options *options)
{
    if (pin(self) < 0)
        return -1;
    int rc = WITHOUT_GIL((transfer->is_write ? ferry_write_many : ferry_read_many)(
        self->handle, segments, count, options, &transfer->request));
    if (rc == 0)
        transfer_track(transfer, &self->transfers);
    else if (check_open(self) == 0)
        raise_last_error(self->path);
    unpin(self);
    return rc;
}

/* Takes over transfer and the segments' layouts. borrowed is false if an exception is set. */
static PyObject *start(file_object *self, struct transfer *transfer, ferry_segment *segments,
                       size_t count, bool borrowed, ferry_transfer_options options)
{
    bool started = borrowed && submit(self, transfer, segments, count, &options) == 0;
    for (size_t i = 0; i < count; i++)
        segment_free_layout(&segments[i]);
    transfers_reap();
    if (started)
        return request_wrap(transfer, &self->base, self->path);
    transfer_release(transfer);
    return NULL;
}

static PyObject *start_one(file_object *self, bool is_write, PyObject *args, PyObject *keywords)
{
    char *names[] = {is_write ? "source" : "into", "offset", "validate", NULL};
    PyObject *memory, *offset = NULL;
    int validate = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, is_write ? "O|O$p:write" : "O|O$p:read", names,
                                     &memory, &offset, &validate) ||
        check_can_start(self, is_write) < 0)
        return NULL;
    struct transfer *transfer = transfer_create(1, is_write);
    if (!transfer)
        return NULL;
    ferry_segment segment = {0};
    bool borrowed = borrow_segment(transfer, 0, memory, offset, &segment) == 0;
    return start(self, transfer, &segment, 1, borrowed, transfer_options(validate));
}

/*
 * The items are pairs or, if a tuple of offsets is given, new arrays. checksums may be NULL.
 * Otherwise it is borrowed after the items, and for as long.
 */
static PyObject *start_items(file_object *self, bool is_write, PyObject *iterable,
                             PyObject *offsets, PyObject *checksums, bool validate)
{
    if (check_can_start(self, is_write) < 0)
        return NULL;
    PyObject *items = PySequence_Tuple(iterable);
    if (!items)
        return NULL;

    PyObject *request = NULL;
    size_t count = (size_t)PyTuple_Size(items);
    ferry_segment *segments = PyMem_Calloc(count, sizeof *segments);
    size_t loan_count = checksums ? count + 1 : count;
    struct transfer *transfer = segments ? transfer_create(loan_count, is_write) : NULL;
    if (transfer) {
        int rc = 0;
        for (size_t i = 0; rc == 0 && i < count; i++) {
            PyObject *item = PyTuple_GetItem(items, (Py_ssize_t)i);
            rc = offsets ? borrow_new(transfer, i, item, offsets, &segments[i])
                         : borrow_pair(transfer, i, item, &segments[i]);
        }
        ferry_transfer_options options = transfer_options(validate);
        if (rc == 0 && checksums)
            rc = borrow_checksums(checksums, count, &transfer->loans[count], &options.checksums);
        request = start(self, transfer, segments, count, rc == 0, options);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(segments);
    Py_DECREF(items);
    return request;
}

static PyObject *start_many(file_object *self, bool is_write, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"pairs", "validate", NULL};
    PyObject *pairs;
    int validate = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords,
                                     is_write ? "O|$p:write_many" : "O|$p:read_many", names, &pairs,
                                     &validate))
        return NULL;
    return start_items(self, is_write, pairs, NULL, NULL, validate);
}

static PyObject *start_checksummed(file_object *self, bool is_write, PyObject *args)
{
    PyObject *pairs, *checksums;
    if (!PyArg_ParseTuple(args, "OO", &pairs, &checksums))
        return NULL;
    return start_items(self, is_write, pairs, NULL, checksums, false);
}

static PyObject *file_read(file_object *self, PyObject *args, PyObject *keywords)
{
    return start_one(self, false, args, keywords);
}

static PyObject *file_write(file_object *self, PyObject *args, PyObject *keywords)
{
    return start_one(self, true, args, keywords);
}

static PyObject *file_read_many(file_object *self, PyObject *args, PyObject *keywords)
{
    return start_many(self, false, args, keywords);
}

static PyObject *file_write_many(file_object *self, PyObject *args, PyObject *keywords)
{
    return start_many(self, true, args, keywords);
}

static PyObject *file_read_checksummed(file_object *self, PyObject *args)
{
    return start_checksummed(self, false, args);
}

static PyObject *file_write_checksummed(file_object *self, PyObject *args)
{
    return start_checksummed(self, true, args);
}

static PyObject *file_read_new(file_object *self, PyObject *args)
{
    PyObject *arrays, *iterable, *checksums;
    if (!PyArg_ParseTuple(args, "OOO", &arrays, &iterable, &checksums))
        return NULL;
    PyObject *offsets = PySequence_Tuple(iterable);
    if (!offsets)
        return NULL;
    PyObject *request =
        start_items(self, false, arrays, offsets, checksums == Py_None ? NULL : checksums, false);
    Py_DECREF(offsets);
    return request;
}

/* ---- Mapping ---- */

static PyObject *file_map(file_object *self, PyObject *nbytes)
{
    uint64_t size;
    if (parse_byte_count(nbytes, "nbytes", &size) < 0 || pin(self) < 0)
        return NULL;
    const int fd = ferry_file_get_facts(self->handle).fd;
    PyThreadState *thread = PyEval_SaveThread();
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    const int code = errno;
    /* A fault then reads megabytes ahead, whatever the device's read_ahead_kb. */
    if (data != MAP_FAILED)
        madvise(data, size, MADV_HUGEPAGE);
    PyEval_RestoreThread(thread);
    unpin(self);
    if (data != MAP_FAILED)
        return buffer_adopt_mapping(data, size);
    errno = code;
    return PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, self->path);
}

static PyObject *file_fileno(file_object *self, PyObject *Py_UNUSED(args))
{
    return check_open(self) < 0 ? NULL : PyLong_FromLong(ferry_file_get_facts(self->handle).fd);
}

/* ---- Syncing and closing ---- */

static int wait_for_requests(void *handle, int64_t timeout_ns)
{
    return ferry_file_drain(handle, timeout_ns);
}

/* The library's sync and close wait too, but can't be interrupted. Needs a pin. */
static int drain(file_object *self)
{
    /* Each slice also covers what other threads have added since, so it alone might never end. */
    uint64_t serial = transfers_next_serial();
    int rc;
    do {
        rc = wait_interruptibly(wait_for_requests, self->handle, WAIT_SLICE_NS);
        transfers_reap();
    } while (rc == -ETIMEDOUT && !transfers_done_before(&self->transfers, serial));
    return rc == WAIT_INTERRUPTED ? -1 : 0;
}

static int abort_handle(ferry_file *handle)
{
    ferry_file_abort(handle);
    return 0;
}

/* Call a function that ends every request so far, and give their memory back. Needs a pin. */
static int settle(file_object *self, int (*step)(ferry_file *))
{
    int rc = WITHOUT_GIL(step(self->handle));
    if (rc < 0)
        raise_last_error(self->path);
    rc = transfers_end_done_loans(&self->transfers);
    transfers_reap();
    return rc;
}

/* Needs a pin. */
static int shut(file_object *self, int (*step)(ferry_file *))
{
    self->closed = true;
    ferry_list_remove(&self->in_open_files);
    return settle(self, step);
}

static PyObject *file_sync(file_object *self, PyObject *Py_UNUSED(args))
{
    if (pin(self) < 0)
        return NULL;
    bool synced = drain(self) == 0 && settle(self, ferry_file_sync) == 0;
    unpin(self);
    return synced ? Py_NewRef(Py_None) : NULL;
}

static int close_file(file_object *self, bool discard)
{
    if (!self->handle)
        return 0;
    self->pins++;
    self->closers++;
    int rc = discard ? 0 : drain(self);
    self->closers--;
    if (rc == 0)
        rc = shut(self, discard ? abort_handle : ferry_file_close);
    const ferry_save_info info = save_info(self);
    unpin(self);
    return rc < 0 || discard ? rc : warn_if_not_atomic(self->path, &info, true);
}

static PyObject *file_close(file_object *self, PyObject *Py_UNUSED(args))
{
    return close_file(self, false) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *file_enter(file_object *self, PyObject *Py_UNUSED(args))
{
    return check_open(self) < 0 ? NULL : Py_NewRef(&self->base);
}

static PyObject *file_exit(file_object *self, PyObject *args)
{
    PyObject *type, *value, *traceback;
    if (!PyArg_UnpackTuple(args, "__exit__", 3, 3, &type, &value, &traceback))
        return NULL;
    bool discard = type != Py_None && is_replacement(self);
    if (close_file(self, discard) == 0)
        return Py_NewRef(Py_None);
    if (is_replacement(self) && !self->closed) { /* The wait was interrupted. */
        saved_error interruption = save_error();
        close_file(self, true);
        restore_error(interruption);
    }
    return NULL;
}

/* A replacement that nobody closed may be incomplete, and a parent reports its own failures. */
static bool owes_report(const file_object *self)
{
    return !is_replacement(self) && self->opener == getpid();
}

static void abandon(file_object *self)
{
    saved_error pending = save_error();
    self->pins++;
    if (shut(self, owes_report(self) ? ferry_file_close : abort_handle) < 0)
        PyErr_WriteUnraisable(self->path);
    unpin(self);
    restore_error(pending);
}

static void file_dealloc(file_object *self)
{
    if (self->handle)
        abandon(self);
    FERRY_LIST_EACH (link, &self->transfers)
        ferry_list_remove(link);
    Py_XDECREF(self->path);
    free_instance(&self->base);
}

void files_drain_at_exit(void)
{
    /* Set apart, since other threads may open and close files during each wait. */
    ferry_link due = FERRY_EMPTY_LIST(due);
    while (!ferry_list_empty(&open_files))
        ferry_list_move_to_back(&due, open_files.next);
    while (!ferry_list_empty(&due)) {
        file_object *self = FERRY_OWNER(due.next, file_object, in_open_files);
        ferry_list_move_to_back(&open_files, &self->in_open_files);
        if (!owes_report(self))
            continue;
        Py_INCREF(&self->base);
        self->pins++;
        if (drain(self) < 0)
            PyErr_WriteUnraisable(self->path);
        unpin(self);
        Py_DECREF(&self->base);
    }
}

void files_close_at_exit(void)
{
    while (!ferry_list_empty(&open_files)) {
        file_object *self = FERRY_OWNER(open_files.next, file_object, in_open_files);
        ferry_list_remove(&self->in_open_files);
        if (self->opener != getpid())
            continue;
        Py_INCREF(&self->base);
        abandon(self);
        Py_DECREF(&self->base);
    }
}

/* ---- The type ---- */

static PyObject *file_get_closed(PyObject *self, void *Py_UNUSED(context))
{
    return PyBool_FromLong(((file_object *)self)->closed);
}

static PyObject *file_get_size(PyObject *object, void *Py_UNUSED(context))
{
    file_object *self = (file_object *)object;
    if (pin(self) < 0)
        return NULL;
    uint64_t size;
    int rc = WITHOUT_GIL(ferry_file_size(self->handle, &size));
    PyObject *result = rc < 0 ? raise_last_error(self->path) : PyLong_FromUnsignedLongLong(size);
    unpin(self);
    return result;
}

static PyObject *file_get_name(PyObject *self, void *Py_UNUSED(context))
{
    return Py_NewRef(((file_object *)self)->path);
}

static PyObject *file_get_in_order(PyObject *object, void *Py_UNUSED(context))
{
    const file_object *self = (file_object *)object;
    return check_open(self) < 0 ? NULL : PyBool_FromLong(save_info(self).is_in_order);
}

static PyObject *file_repr(file_object *self)
{
    return PyUnicode_FromFormat("<%stensorferry.File %R>", self->closed ? "closed " : "",
                                self->path);
}

static PyGetSetDef file_attributes[] = {
    {"closed", file_get_closed, NULL, "Whether the file has been closed.", NULL},
    {"_name", file_get_name, NULL, "The path that it was opened by.", NULL},
    {"_in_order", file_get_in_order, NULL, "Whether it must be written from start to end.", NULL},
    {"size", file_get_size, NULL, "The size in bytes. Unfinished writes may or may not count.",
     NULL},
    {0},
};

static PyMethodDef file_methods[] = {
    {"read", AS_METHOD(file_read), METH_VARARGS | METH_KEYWORDS,
     "read($self, /, into, offset=0, *, validate=False)\n--\n\n"
     "Start filling all of into from offset, and return the Request."},
    {"write", AS_METHOD(file_write), METH_VARARGS | METH_KEYWORDS,
     "write($self, /, source, offset=0, *, validate=False)\n--\n\n"
     "Start writing all of source at offset, and return the Request."},
    {"read_many", AS_METHOD(file_read_many), METH_VARARGS | METH_KEYWORDS,
     "read_many($self, /, pairs, *, validate=False)\n--\n\n"
     "Start one Request that fills each (into, offset)."},
    {"write_many", AS_METHOD(file_write_many), METH_VARARGS | METH_KEYWORDS,
     "write_many($self, /, pairs, *, validate=False)\n--\n\n"
     "Start one Request that writes each (source, offset). Of two that overlap, the later wins."},
    {"_read_checksummed", AS_METHOD(file_read_checksummed), METH_VARARGS,
     "_read_checksummed($self, pairs, checksums, /)\n--\n\n"
     "As read_many, also filling an array('I') with the CRC-32 of each pair."},
    {"_write_checksummed", AS_METHOD(file_write_checksummed), METH_VARARGS,
     "_write_checksummed($self, pairs, checksums, /)\n--\n\n"
     "As write_many, also filling an array('I') with the CRC-32 of each pair."},
    {"_read_new", AS_METHOD(file_read_new), METH_VARARGS,
     "_read_new($self, arrays, offsets, checksums, /)\n--\n\n"
     "As _read_checksummed, for contiguous arrays that nobody sees until it has finished."},
    {"_map", AS_METHOD(file_map), METH_O,
     "_map($self, nbytes, /)\n--\n\n"
     "A buffer over the file's first bytes, copied on write. It holds no descriptor."},
    {"_fileno", AS_METHOD(file_fileno), METH_NOARGS,
     "_fileno($self, /)\n--\n\nThe descriptor, which may be for direct I/O."},
    {"sync", AS_METHOD(file_sync), METH_NOARGS,
     "sync($self, /)\n--\n\n"
     "Wait for every request so far and make the file durable.\n\n"
     "Raises the error of a failed write that nobody waited for."},
    {"close", AS_METHOD(file_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Wait for every request and close, without syncing.\n\n"
     "Raises the error of a failed write that nobody waited for."},
    {"__enter__", AS_METHOD(file_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(file_exit), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot file_slots[] = {
    {Py_tp_doc, "File(path, mode='r', *, create=False, engine=None)\n--\n\n"
                "A regular file whose reads and writes run in the background.\n\n"
                "'r' reads, 'w' empties or makes the file, and 'r+' updates it;\n"
                "with create=True, 'r+' also makes it."},
    {Py_tp_new, file_new},
    {Py_tp_dealloc, file_dealloc},
    {Py_tp_repr, file_repr},
    {Py_tp_methods, file_methods},
    {Py_tp_getset, file_attributes},
    {0},
};

static PyMethodDef functions[] = {
    {"open_replacement", AS_METHOD(open_replacement), METH_VARARGS | METH_KEYWORDS,
     "open_replacement(path, *, durable=True, atomic=None, follow=False, engine=None)\n--\n\n"
     "A new File that takes path's place, atomically at its close where that can be done.\n\n"
     "It is thrown away if it is dropped, or its with block ends in an exception."},
    {"open_shared", open_shared, METH_VARARGS,
     "open_shared(path, cached=False, /)\n--\n\n"
     "A File to read, through the page cache where that pays or, with cached, always."},
    {"open_discarding", open_discarding, METH_O,
     "open_discarding(path, /)\n--\n\n"
     "A File whose writes go nowhere, for their checksums. path is only for messages."},
    {0},
};

int file_add_to_module(PyObject *module)
{
    file_type = add_type(module, "tensorferry.File", sizeof(file_object), file_slots);
    return file_type ? PyModule_AddFunctions(module, functions) : -1;
}
