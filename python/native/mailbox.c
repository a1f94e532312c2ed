#include "mailbox.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "arguments.h"
#include "errors.h"
#include "parts.h"
#include "types.h"

/* Outlives its Python object while notices are due, so none is posted to a reused descriptor. */
struct mailbox {
    atomic_size_t users;
    _Atomic(struct notice *) posted;
    int event_fd;
};

typedef struct mailbox_object {
    PyObject base;
    struct mailbox *box;
} mailbox_object;

static PyTypeObject *mailbox_type;

static void free_notices(struct notice *first)
{
    for (struct notice *next; first; first = next) {
        next = first->next;
        free(first);
    }
}

static void mailbox_release(struct mailbox *box)
{
    if (atomic_fetch_sub(&box->users, 1) > 1)
        return;
    free_notices(atomic_load(&box->posted));
    close(box->event_fd);
    free(box);
}

struct notice *notice_create(PyObject *mailbox, uint64_t ticket)
{
    if (!Py_IS_TYPE(mailbox, mailbox_type)) {
        raise_wrong_type("expected a Mailbox", mailbox);
        return NULL;
    }
    struct notice *created = malloc(sizeof *created);
    if (!created) {
        PyErr_NoMemory();
        return NULL;
    }
    *created = (struct notice){.mailbox = ((mailbox_object *)mailbox)->box, .ticket = ticket};
    atomic_fetch_add(&created->mailbox->users, 1);
    return created;
}

void notice_post(struct notice *notice)
{
    struct mailbox *box = notice->mailbox;
    struct notice *earlier = atomic_load(&box->posted);
    do
        notice->next = earlier;
    while (!atomic_compare_exchange_weak(&box->posted, &earlier, notice));
    if (!earlier)
        eventfd_write(box->event_fd, 1); /* Fails only if the counter is full, hence readable. */
    mailbox_release(box);
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords))
{
    struct mailbox *box = calloc(1, sizeof *box);
    if (!box)
        return PyErr_NoMemory();
    atomic_init(&box->users, 1);
    box->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (box->event_fd < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        free(box);
        return NULL;
    }
    mailbox_object *self = (mailbox_object *)PyType_GenericAlloc(type, 0);
    if (self)
        self->box = box;
    else
        mailbox_release(box);
    return (PyObject *)self;
}

static void mailbox_dealloc(mailbox_object *self)
{
    mailbox_release(self->box);
    free_instance(&self->base);
}

static PyObject *mailbox_fileno(mailbox_object *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(self->box->event_fd);
}

static PyObject *mailbox_collect(mailbox_object *self, PyObject *Py_UNUSED(args))
{
    /* Reset the descriptor first: a notice posted after the exchange must set it again. */
    eventfd_t ignored;
    eventfd_read(self->box->event_fd, &ignored);
    struct notice *posted = atomic_exchange(&self->box->posted, NULL);

    PyObject *tickets = PyList_New(0);
    for (const struct notice *each = posted; each && tickets; each = each->next) {
        PyObject *ticket = PyLong_FromUnsignedLongLong(each->ticket);
        if (!ticket || PyList_Append(tickets, ticket) < 0)
            Py_CLEAR(tickets);
        Py_XDECREF(ticket);
    }
    free_notices(posted);
    if (tickets)
        PyList_Reverse(tickets);
    return tickets;
}

static PyMethodDef mailbox_methods[] = {
    {"fileno", AS_METHOD(mailbox_fileno), METH_NOARGS, "Readable when there is mail to collect."},
    {"collect", AS_METHOD(mailbox_collect), METH_NOARGS, "Take the tickets, oldest first."},
    {0},
};

static PyType_Slot mailbox_slots[] = {
    {Py_tp_doc, "Mailbox()\n--\n\nWhere workers leave the tickets of finished requests."},
    {Py_tp_new, mailbox_new},
    {Py_tp_dealloc, mailbox_dealloc},
    {Py_tp_methods, mailbox_methods},
    {0},
};

int mailbox_add_to_module(PyObject *module)
{
    mailbox_type =
        add_type(module, "tensorferry._native.Mailbox", sizeof(mailbox_object), mailbox_slots);
    return mailbox_type ? 0 : -1;
}
