/* ferry_adamw for tensorferry.optim, which checks that each tensor has its parameter's size. */
#include "parts.h"

#include <errno.h>
#include <tensorferry.h>

#include "borrow.h"
#include "errors.h"
#include "optim/adamw.h"
#include "store.h"
#include "types.h"
#include "waiting.h"

typedef struct AdamW {
    PyObject_HEAD ferry_adamw *handle;
    PyObject *store;
    size_t parameter_count;
} AdamW;

/* One call that runs without the GIL: its C array, and the memory that it has borrowed. */
typedef struct call {
    AdamW *self;
    void *items;
    size_t count;
    struct loan *loans;
    size_t loan_count;
    ferry_float_type *weight_types; /* Of each range. */
    PyObject *bounce;
    PyThreadState *thread;
} call;

static int poll_signals(void *context)
{
    call *this = context;
    PyEval_RestoreThread(this->thread);
    int rc = PyErr_CheckSignals();
    this->thread = PyEval_SaveThread();
    return rc < 0 ? -EINTR : 0;
}

static int fetch(void *context, size_t update, uint64_t first, size_t count, void **values,
                 const void **gradient)
{
    call *this = context;
    PyEval_RestoreThread(this->thread);
    unsigned long long addresses[2] = {0};
    PyObject *pair = PyObject_CallMethod(this->bounce, "fetch", "nKn", (Py_ssize_t)update,
                                         (unsigned long long)first, (Py_ssize_t)count);
    const bool worked = pair && PyArg_ParseTuple(pair, "KK", &addresses[0], &addresses[1]);
    Py_XDECREF(pair);
    this->thread = PyEval_SaveThread();
    *values = (void *)(uintptr_t)addresses[0];
    *gradient = (void *)(uintptr_t)addresses[1];
    return worked ? 0 : -ECANCELED;
}

static int commit(void *context, size_t update, uint64_t first, size_t count)
{
    call *this = context;
    PyEval_RestoreThread(this->thread);
    PyObject *result = PyObject_CallMethod(this->bounce, "commit", "nKn", (Py_ssize_t)update,
                                           (unsigned long long)first, (Py_ssize_t)count);
    const int rc = result ? 0 : -ECANCELED;
    Py_XDECREF(result);
    this->thread = PyEval_SaveThread();
    return rc;
}

/* Borrow until the call ends. None gives no memory. */
static int borrow_for(call *this, PyObject *object, bool writable, ferry_segment *memory)
{
    *memory = (ferry_segment){0};
    return object == Py_None
               ? 0
               : borrow_plain(object, writable, &this->loans[this->loan_count++], memory);
}

static int parse_size(call *this, PyObject *item, void *into)
{
    (void)this;
    *(uint64_t *)into = PyLong_AsUnsignedLongLong(item);
    return PyErr_Occurred() ? -1 : 0;
}

static int parse_update(call *this, PyObject *item, void *into)
{
    ferry_adamw_update *update = into;
    Py_ssize_t parameter;
    unsigned long long step;
    PyObject *values, *gradient;
    int value_type, gradient_type;
    ferry_segment memory[2];
    if (!PyArg_ParseTuple(item, "nKOiOiI(dddddd)", &parameter, &step, &values, &value_type,
                          &gradient, &gradient_type, &update->flags, &update->learning_rate,
                          &update->beta1, &update->beta2, &update->epsilon, &update->weight_decay,
                          &update->gradient_scale) ||
        borrow_for(this, values, true, &memory[0]) < 0 ||
        borrow_for(this, gradient, false, &memory[1]) < 0)
        return -1;
    update->struct_size = sizeof *update;
    update->parameter = parameter;
    update->step = step;
    update->values = memory[0].data;
    update->value_type = value_type;
    update->gradient = memory[1].data;
    update->gradient_type = gradient_type;
    return 0;
}

static int parse_range(call *this, PyObject *item, void *into)
{
    Py_ssize_t parameter;
    int part, weight_type;
    unsigned long long first;
    PyObject *floats;
    ferry_segment memory;
    if (!PyArg_ParseTuple(item, "niKOi", &parameter, &part, &first, &floats, &weight_type) ||
        borrow_for(this, floats, true, &memory) < 0)
        return -1;
    this->weight_types[(ferry_adamw_range *)into - (ferry_adamw_range *)this->items] = weight_type;
    *(ferry_adamw_range *)into =
        (ferry_adamw_range){memory.data, first, memory.size / sizeof(float), parameter, part, 0};
    return 0;
}

static void let_go(call *this)
{
    loans_end(this->loans, this->loan_count);
    PyMem_Free(this->loans);
    PyMem_Free(this->weight_types);
    PyMem_Free(this->items);
}

/* Convert a list and release the GIL. If this gives 0, end with end_call(). */
static int begin_call(call *this, PyObject *list, size_t item_size,
                      int (*parse)(call *, PyObject *, void *))
{
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return -1;
    this->count = count;
    this->items = PyMem_Calloc(count, item_size);
    this->loans = PyMem_Calloc(count, 2 * sizeof *this->loans);
    this->weight_types = PyMem_Calloc(count, sizeof *this->weight_types);
    int rc = 0;
    if (!this->items || !this->loans || !this->weight_types) {
        PyErr_NoMemory();
        rc = -1;
    }
    for (Py_ssize_t i = 0; rc == 0 && i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        rc = item ? parse(this, item, (char *)this->items + i * item_size) : -1;
    }
    if (rc < 0 || !store_handle(this->self->store)) {
        let_go(this);
        return -1;
    }
    this->thread = PyEval_SaveThread();
    return 0;
}

static int end_call(call *this, int rc)
{
    PyEval_RestoreThread(this->thread);
    /* A hook that failed has raised already. */
    if (rc < 0 && !PyErr_Occurred())
        raise_last_store_error();
    let_go(this);
    return rc;
}

static ferry_adamw_hooks hooks_for(call *this)
{
    return (ferry_adamw_hooks){sizeof(ferry_adamw_hooks), this, poll_signals, fetch, commit};
}

/* Returns the number of the first parameter added. */
static PyObject *adamw_add(AdamW *self, PyObject *args)
{
    call this = {.self = self};
    PyObject *sizes;
    int type;
    unsigned flags;
    const char *encoding;
    if (!PyArg_ParseTuple(args, "OiIs", &sizes, &type, &flags, &encoding) ||
        begin_call(&this, sizes, sizeof(uint64_t), parse_size) < 0)
        return NULL;
    if (end_call(&this, ferry_adamw_add_encoded(self->handle, this.items, this.count, type, flags,
                                                encoding)) < 0)
        return NULL;
    /* Counted here, where Ctrl-C can't come between the adding and the counting. */
    self->parameter_count += this.count;
    return PyLong_FromSize_t(self->parameter_count - this.count);
}

static PyObject *adamw_step(AdamW *self, PyObject *args)
{
    call this = {.self = self};
    PyObject *updates;
    if (!PyArg_ParseTuple(args, "OO", &updates, &this.bounce) ||
        begin_call(&this, updates, sizeof(ferry_adamw_update), parse_update) < 0)
        return NULL;
    const ferry_adamw_hooks hooks = hooks_for(&this);
    int rc = end_call(&this, ferry_adamw_step(self->handle, this.items, this.count, &hooks));
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *adamw_check(AdamW *self, PyObject *updates)
{
    call this = {.self = self};
    if (begin_call(&this, updates, sizeof(ferry_adamw_update), parse_update) < 0)
        return NULL;
    const ferry_adamw_hooks hooks = hooks_for(&this);
    int rc = end_call(&this, ferry_adamw_check_step(self->handle, this.items, this.count, &hooks));
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *copy_ranges(AdamW *self, PyObject *ranges, bool inward)
{
    call this = {.self = self};
    if (begin_call(&this, ranges, sizeof(ferry_adamw_range), parse_range) < 0)
        return NULL;
    const ferry_adamw_hooks hooks = hooks_for(&this);
    int rc = end_call(&this, ferry_adamw_copy(self->handle, this.items, this.weight_types,
                                              this.count, inward, &hooks));
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *adamw_read(AdamW *self, PyObject *ranges)
{
    return copy_ranges(self, ranges, false);
}

static PyObject *adamw_write(AdamW *self, PyObject *ranges)
{
    return copy_ranges(self, ranges, true);
}

static PyObject *adamw_reset(AdamW *self, PyObject *Py_UNUSED(arguments))
{
    return ferry_adamw_reset(self->handle) < 0 ? raise_last_error(NULL) : Py_NewRef(Py_None);
}

static PyObject *adamw_is_sound(AdamW *self, PyObject *Py_UNUSED(arguments))
{
    int rc = WITHOUT_GIL(ferry_adamw_read(self->handle, NULL, 0, NULL));
    return PyBool_FromLong(rc == 0);
}

static PyObject *adamw_chunk_elements(AdamW *self, PyObject *Py_UNUSED(arguments))
{
    return PyLong_FromSize_t(ferry_adamw_chunk_elements(self->handle));
}

static PyObject *adamw_kernel(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    return PyUnicode_FromString(ferry_adamw_kernel());
}

static PyObject *adamw_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *store;
    unsigned long long memory_limit;
    unsigned threads;
    if (!PyArg_ParseTuple(args, "OKI", &store, &memory_limit, &threads))
        return NULL;
    ferry_store *handle = store_handle(store);
    if (!handle)
        return NULL;
    const ferry_adamw_options options = {sizeof options, memory_limit, threads, 0};
    AdamW *self = (AdamW *)PyType_GenericAlloc(type, 0);
    if (self && ferry_adamw_create(handle, &options, &self->handle) < 0) {
        raise_last_error(NULL);
        Py_CLEAR(self);
    }
    if (self)
        self->store = Py_NewRef(store);
    return (PyObject *)self;
}

static void adamw_dealloc(AdamW *self)
{
    /* An interrupted step may have left requests to wait for. */
    PyThreadState *thread = PyEval_SaveThread();
    ferry_adamw_free(self->handle);
    PyEval_RestoreThread(thread);
    Py_XDECREF(self->store);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)adamw_add, METH_VARARGS, NULL},
    {"check", (PyCFunction)adamw_check, METH_O, NULL},
    {"step", (PyCFunction)adamw_step, METH_VARARGS, NULL},
    {"read", (PyCFunction)adamw_read, METH_O, NULL},
    {"write", (PyCFunction)adamw_write, METH_O, NULL},
    {"reset", (PyCFunction)adamw_reset, METH_NOARGS, NULL},
    {"is_sound", (PyCFunction)adamw_is_sound, METH_NOARGS, NULL},
    {"chunk_elements", (PyCFunction)adamw_chunk_elements, METH_NOARGS, NULL},
    {"kernel", adamw_kernel, METH_NOARGS | METH_STATIC, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, adamw_new},
    {Py_tp_dealloc, adamw_dealloc},
    {Py_tp_methods, methods},
    {0},
};

int adamw_add_to_module(PyObject *module)
{
    return add_type(module, "tensorferry._native.AdamW", sizeof(AdamW), slots) ? 0 : -1;
}
