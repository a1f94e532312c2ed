#include "engine.h"

#include <stddef.h>
#include <string.h>

#include "arguments.h"
#include "errors.h"
#include "parts.h"
#include "types.h"
#include "waiting.h"

typedef struct engine_object {
    PyObject base;
    ferry_engine *handle; /* NULL while open means the default engine. */
    PyObject *settings;   /* Attribute name -> value, kept so that they outlive close(). */
    size_t pins;
    bool closed;
} engine_object;

typedef enum knob_kind { KNOB_NAME, KNOB_SIZE, KNOB_COUNT, KNOB_SWITCH } knob_kind;

static const struct knob {
    const char *name;
    knob_kind kind;
} knobs[] = {
    {"backend", KNOB_NAME},         {"block_size", KNOB_SIZE},       {"queue_depth", KNOB_COUNT},
    {"threads", KNOB_COUNT},        {"staging_bytes", KNOB_SIZE},    {"direct", KNOB_SWITCH},
    {"single_submit", KNOB_SWITCH}, {"overlap_events", KNOB_SWITCH}, {"gds", KNOB_SWITCH},
};

static const struct counter {
    const char *name;
    size_t offset;
} counters[] = {
    {"zero_copy_bytes", offsetof(ferry_stats, zero_copy_bytes)},
    {"staged_bytes", offsetof(ferry_stats, staged_bytes)},
    {"cached_bytes", offsetof(ferry_stats, cached_bytes)},
    {"gds_bytes", offsetof(ferry_stats, gds_bytes)},
    {"read_bytes", offsetof(ferry_stats, read_bytes)},
    {"written_bytes", offsetof(ferry_stats, written_bytes)},
    {"device_requests", offsetof(ferry_stats, device_requests)},
    {"submit_calls", offsetof(ferry_stats, submit_calls)},
    {"overlapped_blocks", offsetof(ferry_stats, overlapped_blocks)},
    {"retries", offsetof(ferry_stats, retries)},
    {"peak_queue_depth", offsetof(ferry_stats, peak_queue_depth)},
    {"peak_staging_bytes", offsetof(ferry_stats, peak_staging_bytes)},
    {"threads_used", offsetof(ferry_stats, threads_used)},
};

static PyTypeObject *engine_type;

/* Knobs travel as text, so that the library alone decides what is in range. */
static PyObject *knob_as_text(const struct knob *knob, PyObject *value)
{
    static const char *const expected[] = {[KNOB_NAME] = "a string",
                                           [KNOB_SIZE] = "an integer or a size such as '4M'",
                                           [KNOB_COUNT] = "an integer",
                                           [KNOB_SWITCH] = "True, False or None"};
    knob_kind kind = knob->kind;
    if (PyBool_Check(value)) {
        if (kind == KNOB_SWITCH)
            return PyUnicode_FromString(value == Py_True ? "on" : "off");
    } else if (PyUnicode_Check(value)) {
        if (kind == KNOB_NAME || kind == KNOB_SIZE)
            return Py_NewRef(value);
    } else if (PyIndex_Check(value) && (kind == KNOB_SIZE || kind == KNOB_COUNT)) {
        return PyNumber_ToBase(value, 10);
    }
    char expectation[96];
    PyOS_snprintf(expectation, sizeof expectation, "%s must be %s", knob->name, expected[kind]);
    return raise_wrong_type(expectation, value);
}

static int set_knob(ferry_engine_options *options, PyObject *name, PyObject *value)
{
    const struct knob *knob = NULL;
    for (size_t i = 0; i < sizeof knobs / sizeof *knobs; i++)
        if (PyUnicode_CompareWithASCIIString(name, knobs[i].name) == 0)
            knob = &knobs[i];
    if (!knob) {
        PyErr_Format(PyExc_TypeError, "Engine() got an unexpected keyword argument %R", name);
        return -1;
    }
    if (value == Py_None)
        return 0;

    PyObject *text = knob_as_text(knob, value);
    const char *utf8;
    int rc = text && PyArg_Parse(text, "s", &utf8) ? 0 : -1;
    if (rc == 0 && ferry_engine_options_set(options, knob->name, utf8) < 0) {
        raise_last_error(NULL);
        rc = -1;
    }
    Py_XDECREF(text);
    return rc;
}

static PyObject *switch_value(ferry_switch value)
{
    if (value == FERRY_DEFAULT)
        return Py_None;
    return value == FERRY_ON ? Py_True : Py_False;
}

static PyObject *read_settings(ferry_engine *handle)
{
    ferry_engine_options options = {.struct_size = sizeof options};
    if (ferry_engine_get_options(handle, &options) < 0)
        return raise_last_error(NULL);
    return Py_BuildValue("{ss sK sI sI sK sO sO sO sO ss}",                          //
                         "backend", options.backend,                                 //
                         "block_size", (unsigned long long)options.block_size,       //
                         "queue_depth", options.queue_depth,                         //
                         "threads", options.threads,                                 //
                         "staging_bytes", (unsigned long long)options.staging_bytes, //
                         "direct", switch_value(options.direct),                     //
                         "single_submit", switch_value(options.single_submit),       //
                         "overlap_events", switch_value(options.overlap_events),     //
                         "gds", switch_value(options.gds),                           //
                         "fallback_reason", ferry_engine_fallback_reason(handle));
}

/* Takes over handle, also on failure. */
static PyObject *wrap_engine(ferry_engine *handle)
{
    engine_object *self = (engine_object *)PyType_GenericAlloc(engine_type, 0);
    if (!self) {
        ferry_engine_free(handle);
        return NULL;
    }
    self->handle = handle;
    self->settings = read_settings(handle);
    if (!self->settings)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *engine_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords)
{
    if (PyTuple_Size(args) > 0)
        return PyErr_Format(PyExc_TypeError, "Engine() takes only keyword arguments");
    ferry_engine_options options = {.struct_size = sizeof options};
    PyObject *name, *value;
    for (Py_ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &name, &value);)
        if (set_knob(&options, name, value) < 0)
            return NULL;

    ferry_engine *handle;
    int rc = WITHOUT_GIL(ferry_engine_create(&options, &handle));
    return rc < 0 ? raise_last_error(NULL) : wrap_engine(handle);
}

static PyObject *default_engine(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return wrap_engine(NULL);
}

static void free_handle_if_unused(engine_object *self)
{
    if (!self->closed || self->pins > 0 || !self->handle)
        return;
    ferry_engine *handle = self->handle;
    self->handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    ferry_engine_free(handle);
    PyEval_RestoreThread(thread);
}

static int check_open(const engine_object *self)
{
    if (!self->closed)
        return 0;
    PyErr_SetString(PyExc_ValueError, "the engine is closed");
    return -1;
}

int engine_pin(PyObject *engine, ferry_engine **handle)
{
    *handle = NULL;
    if (engine == Py_None)
        return 0;
    if (!Py_IS_TYPE(engine, engine_type)) {
        raise_wrong_type("engine must be an Engine or None", engine);
        return -1;
    }
    engine_object *self = (engine_object *)engine;
    if (check_open(self) < 0)
        return -1;
    self->pins++;
    *handle = self->handle;
    return 0;
}

void engine_unpin(PyObject *engine)
{
    if (engine == Py_None)
        return;
    engine_object *self = (engine_object *)engine;
    self->pins--;
    free_handle_if_unused(self);
}

int engine_open_path(PyObject *engine, PyObject *path, path_opener *opener, void *context)
{
    PyObject *encoded;
    if (!PyUnicode_FSConverter(path, (void *)&encoded))
        return -1;
    ferry_engine *handle;
    int rc = engine_pin(engine, &handle);
    if (rc == 0) {
        const char *text = PyBytes_AsString(encoded);
        rc = WITHOUT_GIL(opener(handle, text, context));
        if (rc < 0)
            raise_last_error(path);
        engine_unpin(engine);
    }
    Py_DECREF(encoded);
    return rc;
}

static PyObject *engine_close(engine_object *self, PyObject *Py_UNUSED(args))
{
    self->closed = true;
    free_handle_if_unused(self);
    return Py_NewRef(Py_None);
}

static void engine_dealloc(engine_object *self)
{
    self->closed = true;
    free_handle_if_unused(self);
    Py_XDECREF(self->settings);
    free_instance(&self->base);
}

static PyObject *engine_enter(engine_object *self, PyObject *Py_UNUSED(args))
{
    return check_open(self) < 0 ? NULL : Py_NewRef(&self->base);
}

static PyObject *engine_stats(engine_object *self, PyObject *Py_UNUSED(args))
{
    if (check_open(self) < 0)
        return NULL;
    ferry_stats stats = {.struct_size = sizeof stats};
    if (ferry_engine_get_stats(self->handle, &stats) < 0)
        return raise_last_error(NULL);

    PyObject *totals = PyDict_New();
    for (size_t i = 0; totals && i < sizeof counters / sizeof *counters; i++) {
        uint64_t count;
        memcpy(&count, (const char *)&stats + counters[i].offset, sizeof count);
        PyObject *value = PyLong_FromUnsignedLongLong(count);
        if (!value || PyDict_SetItemString(totals, counters[i].name, value) < 0)
            Py_CLEAR(totals);
        Py_XDECREF(value);
    }
    return totals;
}

static PyObject *get_setting(PyObject *self, void *name)
{
    return PyMapping_GetItemString(((engine_object *)self)->settings, name);
}

static PyObject *get_gds_reason(PyObject *object, void *Py_UNUSED(closure))
{
    engine_object *self = (engine_object *)object;
    return check_open(self) < 0 ? NULL
                                : PyUnicode_DecodeFSDefault(ferry_engine_gds_reason(self->handle));
}

static PyObject *engine_repr(engine_object *self)
{
    return PyUnicode_FromFormat("<%stensorferry.Engine backend=%R>", self->closed ? "closed " : "",
                                PyDict_GetItemString(self->settings, "backend"));
}

#define SETTING(name, doc)                                                                         \
    {                                                                                              \
        name, get_setting, NULL, doc, name                                                         \
    }

static PyGetSetDef engine_attributes[] = {
    SETTING("backend", "'uring', 'aio' or 'threads'."),
    SETTING("block_size", "The most bytes in one device request."),
    SETTING("queue_depth", "The most device requests that each worker keeps in flight."),
    SETTING("threads", "The number of workers."),
    SETTING("staging_bytes", "Memory for data that can't go straight to the device."),
    SETTING("direct", "Whether the page cache is bypassed; None if that is chosen per file."),
    SETTING("single_submit", "Whether the kernel is handed one block per call."),
    SETTING("overlap_events", "Whether the queue is refilled as blocks finish."),
    SETTING("gds", "Whether GPUDirect Storage is used; None if that is chosen per file."),
    {"gds_reason", get_gds_reason, NULL, "Why GPUDirect was first passed over, or ''.", NULL},
    SETTING("fallback_reason", "Why 'auto' passed over each faster backend, or ''."),
    {0},
};

static PyMethodDef engine_methods[] = {
    {"stats", AS_METHOD(engine_stats), METH_NOARGS,
     "stats($self, /)\n--\n\nTotals since the engine started, by name."},
    {"close", AS_METHOD(engine_close), METH_NOARGS,
     "close($self, /)\n--\n\nRefuse new files. The workers stop when the open ones are closed."},
    {"__enter__", AS_METHOD(engine_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(engine_close), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot engine_slots[] = {
    {Py_tp_doc,
     "Engine(*, backend='auto', block_size=None, queue_depth=None, threads=None, "
     "staging_bytes=None, direct=None, single_submit=False, overlap_events=True, gds=None)\n--\n\n"
     "Worker threads and staging memory, shared by the files opened on them."},
    {Py_tp_new, engine_new},
    {Py_tp_dealloc, engine_dealloc},
    {Py_tp_repr, engine_repr},
    {Py_tp_methods, engine_methods},
    {Py_tp_getset, engine_attributes},
    {0},
};

static PyMethodDef functions[] = {
    {"default_engine", default_engine, METH_NOARGS,
     "default_engine()\n--\n\nA view of the engine that engine=None stands for."},
    {0},
};

int engine_add_to_module(PyObject *module)
{
    engine_type = add_type(module, "tensorferry.Engine", sizeof(engine_object), engine_slots);
    return engine_type ? PyModule_AddFunctions(module, functions) : -1;
}
