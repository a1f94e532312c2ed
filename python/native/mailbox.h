/* Telling an event loop which requests have finished, through one eventfd and without the GIL. */
#ifndef NATIVE_MAILBOX_H
#define NATIVE_MAILBOX_H

#include <Python.h>
#include <stdint.h>

/* A ticket on its way to a mailbox. Whoever holds it may chain it through next. */
struct notice {
    struct notice *next;
    struct mailbox *mailbox;
    uint64_t ticket;
};

/* NULL with an exception set on failure. */
struct notice *notice_create(PyObject *mailbox, uint64_t ticket);

/* Hand the notice over to its mailbox. Any thread may; it takes no lock. */
void notice_post(struct notice *notice);

#endif
