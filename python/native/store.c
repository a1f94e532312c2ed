#include "store.h"

#include <errno.h>

#include "arguments.h"
#include "engine.h"
#include "errors.h"
#include "parts.h"
#include "request.h"
#include "store_keys.h"
#include "types.h"
#include "waiting.h"

typedef struct store_object {
    PyObject base;
    ferry_store *handle;   /* A closed one holds nothing, so it stays until the object goes. */
    PyObject *directories; /* A tuple. */
    size_t closers;        /* Calls that are waiting to close. New work is refused meanwhile. */
    bool closed;
    ferry_link transfers;
} store_object;

static PyTypeObject *store_type;

static int check_open(const store_object *self)
{
    if (!self->closed && self->closers == 0)
        return 0;
    PyErr_Format(PyExc_ValueError, "the store in %R is closed", self->directories);
    return -1;
}

ferry_store *store_handle(PyObject *store)
{
    if (!Py_IS_TYPE(store, store_type)) {
        raise_wrong_type("expected a tensorferry.Store", store);
        return NULL;
    }
    return check_open((store_object *)store) < 0 ? NULL : ((store_object *)store)->handle;
}

/* ---- Opening ---- */

/* A number, or text such as "4G". */
static int parse_size(PyObject *object, const char *name, uint64_t *bytes)
{
    if (!PyUnicode_Check(object))
        return parse_byte_count(object, name, bytes);
    const char *text;
    if (!PyArg_Parse(object, "s", &text))
        return -1;
    if (ferry_parse_size(text, bytes) == 0)
        return 0;
    raise_last_error(NULL);
    return -1;
}

static PyObject *module_parse_size(PyObject *Py_UNUSED(module), PyObject *text)
{
    uint64_t bytes;
    return parse_size(text, "size", &bytes) < 0 ? NULL : PyLong_FromUnsignedLongLong(bytes);
}

static PyObject *list_directories(PyObject *given)
{
    const int is_one =
        PyUnicode_Check(given) || PyBytes_Check(given) ? 1 : has_attribute(given, "__fspath__");
    if (is_one < 0)
        return NULL;
    if (!is_one && !PyType_GetSlot(Py_TYPE(given), Py_tp_iter))
        return raise_wrong_type("expected a directory or a list of directories", given);
    PyObject *paths = is_one ? PyTuple_Pack(1, given) : PySequence_Tuple(given);
    PyObject *names = paths ? PyTuple_New(PyTuple_Size(paths)) : NULL;
    for (Py_ssize_t i = 0; names && i < PyTuple_Size(paths); i++) {
        PyObject *name;
        if (!PyUnicode_FSDecoder(PyTuple_GetItem(paths, i), (void *)&name) ||
            PyTuple_SetItem(names, i, name) < 0)
            Py_CLEAR(names);
    }
    Py_XDECREF(paths);
    return names;
}

static int open_handle(store_object *self, PyObject *engine, const ferry_store_options *options)
{
    const Py_ssize_t count = PyTuple_Size(self->directories);
    PyObject *encoded[FERRY_MAX_DIRECTORIES] = {0};
    const char *paths[FERRY_MAX_DIRECTORIES] = {0};
    int rc = 0;
    /* The library refuses more before it looks at any. */
    for (Py_ssize_t i = 0; rc == 0 && i < count && i < FERRY_MAX_DIRECTORIES; i++) {
        encoded[i] = PyUnicode_EncodeFSDefault(PyTuple_GetItem(self->directories, i));
        paths[i] = encoded[i] ? PyBytes_AsString(encoded[i]) : NULL;
        rc = paths[i] ? 0 : -1;
    }
    ferry_engine *handle;
    if (rc == 0 && (rc = engine_pin(engine, &handle)) == 0) {
        rc = WITHOUT_GIL(ferry_store_create(handle, paths, (size_t)count, options, &self->handle));
        if (rc < 0)
            raise_last_store_error();
        engine_unpin(engine);
    }
    for (size_t i = 0; i < FERRY_MAX_DIRECTORIES; i++)
        Py_XDECREF(encoded[i]);
    return rc;
}

static int read_stats(store_object *self, ferry_store_stats *stats)
{
    *stats = (ferry_store_stats){.struct_size = sizeof *stats};
    if (check_open(self) < 0)
        return -1;
    if (WITHOUT_GIL(ferry_store_get_stats(self->handle, stats)) == 0)
        return 0;
    raise_last_store_error();
    return -1;
}

static int warn_of_directories_in_memory(store_object *self)
{
    ferry_store_stats stats;
    int rc = read_stats(self, &stats);
    for (Py_ssize_t i = 0; rc == 0 && i < PyTuple_Size(self->directories); i++)
        if (stats.directories_in_memory >> i & 1)
            rc = PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                                  "%R is in RAM (tmpfs), so swapping to it frees no memory",
                                  PyTuple_GetItem(self->directories, i));
    return rc;
}

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"dirs", "capacity", "engine", NULL};
    PyObject *directories, *capacity = Py_None, *engine = Py_None;
    ferry_store_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|O$O:Store", names, &directories, &capacity,
                                     &engine) ||
        (capacity != Py_None && parse_size(capacity, "capacity", &options.capacity) < 0))
        return NULL;
    if (capacity != Py_None && !options.capacity)
        return PyErr_Format(PyExc_ValueError, "capacity must be positive, or None for no limit");

    store_object *self = (store_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    ferry_list_init(&self->transfers);
    self->directories = list_directories(directories);
    if (self->directories && open_handle(self, engine, &options) == 0 &&
        warn_of_directories_in_memory(self) == 0)
        return &self->base;
    Py_DECREF(&self->base);
    return NULL;
}

/* ---- Values ---- */

static PyObject *raise_for_key(int rc, PyObject *key)
{
    if (rc != -ENOENT)
        return raise_last_store_error();
    PyObject *arguments = PyTuple_Pack(1, key); /* Or a tuple key would be spread out. */
    if (arguments)
        PyErr_SetObject(PyExc_KeyError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static PyObject *start(store_object *self, bool is_put, PyObject *args, PyObject *keywords)
{
    char *names[] = {"key", is_put ? "source" : "into", NULL};
    PyObject *name, *memory;
    store_key key;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, is_put ? "OO:put" : "OO:get", names, &name,
                                     &memory) ||
        store_key_encode(name, &key) < 0)
        return NULL;
    struct transfer *transfer = transfer_create(1, is_put);
    if (!transfer)
        return NULL;

    ferry_segment segment = {0};
    int rc = transfer_borrow(transfer, 0, memory, &segment);
    if (rc == 0 && (rc = check_open(self)) == 0) {
        rc = WITHOUT_GIL((is_put ? ferry_store_put : ferry_store_get)(
            self->handle, key.data, key.size, &segment, &transfer->request));
        if (rc == 0)
            transfer_track(transfer, &self->transfers);
        else
            raise_for_key(rc, name);
    }
    segment_free_layout(&segment);
    transfers_reap();
    if (rc == 0)
        return request_wrap(transfer, &self->base, self->directories);
    transfer_release(transfer);
    return NULL;
}

static PyObject *store_put(store_object *self, PyObject *args, PyObject *keywords)
{
    return start(self, true, args, keywords);
}

static PyObject *store_get(store_object *self, PyObject *args, PyObject *keywords)
{
    return start(self, false, args, keywords);
}

static int store_delete(store_object *self, PyObject *name, PyObject *value)
{
    if (value) {
        PyErr_SetString(PyExc_TypeError, "a Store takes values by put(key, source)");
        return -1;
    }
    store_key key;
    if (store_key_encode(name, &key) < 0 || check_open(self) < 0)
        return -1;
    int rc = WITHOUT_GIL(ferry_store_delete(self->handle, key.data, key.size));
    if (rc < 0)
        raise_for_key(rc, name);
    return rc < 0 ? -1 : 0;
}

/* Gives 1 and the size, 0 for an unknown key, or -1 with an exception set. */
static int look_up(store_object *self, PyObject *name, uint64_t *size)
{
    store_key key;
    if (store_key_encode(name, &key) < 0 || check_open(self) < 0)
        return -1;
    int rc = WITHOUT_GIL(ferry_store_value_size(self->handle, key.data, key.size, size));
    if (rc == 0 || rc == -ENOENT)
        return rc == 0;
    raise_last_store_error();
    return -1;
}

static int store_contains(store_object *self, PyObject *name)
{
    uint64_t size;
    return look_up(self, name, &size);
}

static PyObject *store_nbytes(store_object *self, PyObject *name)
{
    uint64_t size;
    int found = look_up(self, name, &size);
    return found < 0 ? NULL
           : found   ? PyLong_FromUnsignedLongLong(size)
                     : raise_for_key(-ENOENT, name);
}

static Py_ssize_t store_length(store_object *self)
{
    ferry_store_stats stats;
    return read_stats(self, &stats) < 0 ? -1 : (Py_ssize_t)stats.keys;
}

static PyObject *store_iterate(store_object *self)
{
    PyObject *keys = check_open(self) < 0 ? NULL : store_keys_list(self->handle);
    PyObject *iterator = keys ? PyObject_GetIter(keys) : NULL;
    Py_XDECREF(keys);
    return iterator;
}

static PyObject *store_stats(store_object *self, PyObject *Py_UNUSED(args))
{
    ferry_store_stats stats;
    if (read_stats(self, &stats) < 0)
        return NULL;
    return Py_BuildValue("{sKsKsK}", "keys", (unsigned long long)stats.keys, "live_bytes",
                         (unsigned long long)stats.live_bytes, "disk_bytes",
                         (unsigned long long)stats.disk_bytes);
}

static PyObject *store_reserve(store_object *self, PyObject *size)
{
    uint64_t bytes;
    if (parse_size(size, "nbytes", &bytes) < 0 || check_open(self) < 0)
        return NULL;
    return WITHOUT_GIL(ferry_store_reserve(self->handle, bytes)) < 0 ? raise_last_store_error()
                                                                     : Py_NewRef(Py_None);
}

/* ---- Closing ---- */

static int wait_for_requests(void *handle, int64_t timeout_ns)
{
    /* Even a look takes the store's lock, so it is not made with the GIL held. */
    return timeout_ns ? ferry_store_drain(handle, timeout_ns) : -ETIMEDOUT;
}

static int shut(store_object *self)
{
    self->closed = true;
    int rc = WITHOUT_GIL(ferry_store_close(self->handle));
    if (rc < 0)
        raise_last_store_error();
    rc = transfers_end_done_loans(&self->transfers);
    transfers_reap();
    return rc;
}

static PyObject *store_close(store_object *self, PyObject *Py_UNUSED(args))
{
    /* The library's close waits too, but can't be interrupted. */
    self->closers++;
    int rc = wait_interruptibly(wait_for_requests, self->handle, FERRY_FOREVER);
    self->closers--;
    return rc == WAIT_INTERRUPTED || shut(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *store_enter(store_object *self, PyObject *Py_UNUSED(args))
{
    return check_open(self) < 0 ? NULL : Py_NewRef(&self->base);
}

static void store_dealloc(store_object *self)
{
    if (self->handle) {
        saved_error pending = save_error();
        if (shut(self) < 0)
            PyErr_WriteUnraisable(self->directories);
        ferry_store_free(self->handle);
        restore_error(pending);
    }
    FERRY_LIST_EACH (link, &self->transfers)
        ferry_list_remove(link);
    Py_XDECREF(self->directories);
    free_instance(&self->base);
}

/* ---- The type ---- */

static PyObject *store_get_closed(PyObject *self, void *Py_UNUSED(context))
{
    return PyBool_FromLong(((store_object *)self)->closed);
}

static PyObject *store_repr(store_object *self)
{
    return PyUnicode_FromFormat("<%stensorferry.Store in %R>", self->closed ? "closed " : "",
                                self->directories);
}

static PyGetSetDef store_attributes[] = {
    {"closed", store_get_closed, NULL, "Whether the store has been closed.", NULL},
    {0},
};

static PyMethodDef store_methods[] = {
    {"put", AS_METHOD(store_put), METH_VARARGS | METH_KEYWORDS,
     "put($self, /, key, source)\n--\n\n"
     "Start storing all of source under key, and return the Request."},
    {"get", AS_METHOD(store_get), METH_VARARGS | METH_KEYWORDS,
     "get($self, /, key, into)\n--\n\n"
     "Start filling into, which must have the value's size, and return the Request."},
    {"nbytes", AS_METHOD(store_nbytes), METH_O,
     "nbytes($self, key, /)\n--\n\nThe size of key's value."},
    {"reserve", AS_METHOD(store_reserve), METH_O,
     "reserve($self, nbytes, /)\n--\n\n"
     "Hold disk space for values of nbytes in all, so that a lack of room shows now."},
    {"stats", AS_METHOD(store_stats), METH_NOARGS,
     "stats($self, /)\n--\n\nA dict of keys, live_bytes and disk_bytes."},
    {"close", AS_METHOD(store_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Wait for every request, and give the disk space back.\n\n"
     "Raises the error of a failed put that nobody waited for."},
    {"__enter__", AS_METHOD(store_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(store_close), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot store_slots[] = {
    {Py_tp_doc,
     "Store(dirs, capacity=None, *, engine=None)\n--\n\n"
     "Keyed values on disk, striped over one directory or several, until it is closed.\n\n"
     "capacity limits the values' total size, and is reserved at once."},
    {Py_tp_new, store_new},
    {Py_tp_dealloc, store_dealloc},
    {Py_tp_repr, store_repr},
    {Py_tp_iter, store_iterate},
    {Py_tp_methods, store_methods},
    {Py_tp_getset, store_attributes},
    {Py_mp_length, store_length},
    {Py_mp_ass_subscript, store_delete},
    {Py_sq_contains, store_contains},
    {0},
};

static PyMethodDef functions[] = {
    {"parse_size", module_parse_size, METH_O,
     "parse_size(text, /)\n--\n\nThe bytes in a size such as '256M'."},
    {0},
};

int store_add_to_module(PyObject *module)
{
    store_type = add_type(module, "tensorferry.Store", sizeof(store_object), store_slots);
    return store_type ? PyModule_AddFunctions(module, functions) : -1;
}
