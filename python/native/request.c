#include "request.h"

#include <errno.h>
#include <time.h>

#include "arguments.h"
#include "errors.h"
#include "parts.h"
#include "types.h"
#include "waiting.h"

typedef struct request_object {
    PyObject base;
    struct transfer *transfer;
    PyObject *owner;
    PyObject *path;
    bool cancelled;
} request_object;

static PyTypeObject *request_type;

PyObject *request_wrap(struct transfer *transfer, PyObject *owner, PyObject *path)
{
    request_object *self = (request_object *)PyType_GenericAlloc(request_type, 0);
    if (!self) {
        transfer_release(transfer);
        return NULL;
    }
    self->transfer = transfer;
    self->owner = Py_NewRef(owner);
    self->path = Py_NewRef(path);
    return &self->base;
}

static void request_dealloc(request_object *self)
{
    transfer_release(self->transfer);
    Py_XDECREF(self->owner);
    Py_DECREF(self->path);
    free_instance(&self->base);
}

/* For a failed request's last blocks. A real wait would count as reporting the failure. */
static int wait_without_outcome(void *request, int64_t timeout_ns)
{
    static const struct timespec pause = {.tv_nsec = 1000000};
    if (timeout_ns > 0)
        nanosleep(&pause, NULL);
    return ferry_request_done(request) ? 0 : -ETIMEDOUT;
}

static PyObject *raise_failure(const request_object *self)
{
    return PyTuple_Check(self->path) ? raise_last_store_error() : raise_last_error(self->path);
}

static PyObject *request_wait(request_object *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", NULL};
    PyObject *timeout = Py_None;
    int64_t timeout_ns;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O:wait", names, &timeout) ||
        parse_timeout(timeout, &timeout_ns) < 0)
        return NULL;

    int rc = wait_for_request(self->transfer->request, timeout_ns);
    if (rc == WAIT_INTERRUPTED)
        return NULL;
    if (rc == -ETIMEDOUT)
        return PyErr_Format(PyExc_TimeoutError, "the request on %R is still running after %S s",
                            self->path, timeout);
    if (rc == 0 && transfer_deliver(self->transfer) < 0)
        return NULL;
    PyObject *moved =
        rc < 0 ? raise_failure(self) : PyLong_FromUnsignedLongLong(self->transfer->size);
    transfer_end_loans(self->transfer);
    Py_CLEAR(self->owner);
    transfers_reap();
    return moved;
}

static PyObject *request_done(request_object *self, PyObject *Py_UNUSED(args))
{
    bool done = ferry_request_done(self->transfer->request);
    if (done && transfer_deliver(self->transfer) < 0)
        return NULL;
    if (done)
        transfer_end_loans(self->transfer);
    return PyBool_FromLong(done);
}

static PyObject *request_ends_within(request_object *self, PyObject *timeout)
{
    int64_t timeout_ns;
    if (parse_timeout(timeout, &timeout_ns) < 0)
        return NULL;
    const int rc = wait_for_request(self->transfer->request, timeout_ns);
    return rc == WAIT_INTERRUPTED ? NULL : PyBool_FromLong(rc != -ETIMEDOUT);
}

static PyObject *request_bytes_moved(request_object *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(ferry_request_bytes_moved(self->transfer->request));
}

static PyObject *request_size(request_object *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(self->transfer->size);
}

static void ask_to_stop(request_object *self)
{
    if (ferry_request_cancel(self->transfer->request))
        self->cancelled = true;
}

static PyObject *request_start_cancel(request_object *self, PyObject *Py_UNUSED(args))
{
    ask_to_stop(self);
    return Py_NewRef(Py_None);
}

static PyObject *request_cancel(request_object *self, PyObject *Py_UNUSED(args))
{
    ask_to_stop(self);
    ferry_request *request = self->transfer->request;
    const int rc = self->cancelled
                       ? wait_for_request(request, FERRY_FOREVER)
                       : wait_interruptibly(wait_without_outcome, request, FERRY_FOREVER);
    if (rc == WAIT_INTERRUPTED)
        return NULL;
    transfer_end_loans(self->transfer);
    return PyBool_FromLong(self->cancelled);
}

static PyObject *request_notify(request_object *self, PyObject *args)
{
    PyObject *mailbox;
    unsigned long long ticket;
    if (!PyArg_ParseTuple(args, "OK:_notify", &mailbox, &ticket))
        return NULL;
    struct notice *notice = notice_create(mailbox, ticket);
    if (!notice)
        return NULL;
    transfer_notify(self->transfer, notice);
    return Py_NewRef(Py_None);
}

static PyObject *request_await(PyObject *self)
{
    /* Imported on first use, because asyncio is slow to import. */
    static PyObject *outcome_of;
    if (!outcome_of) {
        PyObject *awaiting = PyImport_ImportModule("tensorferry._awaiting");
        outcome_of = awaiting ? PyObject_GetAttrString(awaiting, "outcome_of") : NULL;
        Py_XDECREF(awaiting);
    }
    return outcome_of ? PyObject_CallFunctionObjArgs(outcome_of, self, NULL) : NULL;
}

static PyObject *request_repr(request_object *self)
{
    const struct transfer *transfer = self->transfer;
    return PyUnicode_FromFormat("<tensorferry.Request: %s %s of %llu bytes on %R>",
                                ferry_request_done(transfer->request) ? "finished" : "running",
                                transfer->is_write ? "write" : "read",
                                (unsigned long long)transfer->size, self->path);
}

static PyMethodDef request_methods[] = {
    {"wait", AS_METHOD(request_wait), METH_VARARGS | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "Return the number of bytes moved, or raise why the request failed.\n\n"
     "After TimeoutError or KeyboardInterrupt the request is still running."},
    {"done", AS_METHOD(request_done), METH_NOARGS,
     "done($self, /)\n--\n\nWhether the request has finished, well or not."},
    {"cancel", AS_METHOD(request_cancel), METH_NOARGS,
     "cancel($self, /)\n--\n\n"
     "Stop the request, and return once nothing touches its memory.\n\n"
     "True if it ended cancelled; False if it had already finished or failed."},
    {"_ends_within", AS_METHOD(request_ends_within), METH_O,
     "Wait for up to these seconds. Follow True with wait(), which reports the outcome."},
    {"_bytes_moved", AS_METHOD(request_bytes_moved), METH_NOARGS, "How many, so far."},
    {"_size", AS_METHOD(request_size), METH_NOARGS, "How many bytes it is to move."},
    {"_start_cancel", AS_METHOD(request_start_cancel), METH_NOARGS,
     "Ask the request to stop, without waiting."},
    {"_notify", AS_METHOD(request_notify), METH_VARARGS,
     "Post a ticket to a mailbox once the request has finished."},
    {0},
};

static PyType_Slot request_slots[] = {
    {Py_tp_doc, "A transfer in the background. It can be awaited, and goes on if it is dropped."},
    {Py_tp_dealloc, request_dealloc},
    {Py_tp_repr, request_repr},
    {Py_tp_methods, request_methods},
    {Py_am_await, request_await},
    {0},
};

int request_add_to_module(PyObject *module)
{
    request_type = add_type(module, "tensorferry.Request", sizeof(request_object), request_slots);
    return request_type ? 0 : -1;
}
