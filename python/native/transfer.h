/*
 * A request together with the memory that it has borrowed.
 *
 * A transfer outlives a dropped Request. When it finishes, the worker puts it on a lock-free list,
 * and a Python thread later ends its loans. Every function here needs the GIL; all but
 * transfer_create() and transfer_borrow() keep an exception that is already set.
 */
#ifndef NATIVE_TRANSFER_H
#define NATIVE_TRANSFER_H

#include <Python.h>
#include <tensorferry.h>

#include "base/list.h"
#include "borrow.h"
#include "mailbox.h"

struct transfer {
    ferry_link in_owner; /* Linked from transfer_track() until the loans end. */
    struct transfer *next_finished;
    _Atomic(struct notice *) notices;
    ferry_request *request;
    uint64_t serial; /* Grows along the owner's list. */
    uint64_t size;
    size_t users;
    bool is_write;
    bool is_overdue, is_given_up; /* Delivering failed: unheard, so it is a user; or reported. */
    PyObject *host_bounces;       /* A list, or NULL. It outlasts the loans, for late waiters. */
    size_t loan_count;
    struct loan loans[];
};

/* The caller fills the loans, sets request, and is the first user. */
struct transfer *transfer_create(size_t loan_count, bool is_write);

/* As borrow_memory(), into the loan with this index. Adds to size. */
int transfer_borrow(struct transfer *transfer, size_t index, PyObject *object,
                    ferry_segment *segment);

/* Keep a started transfer until it finishes, on its owner's list of those that hold memory. */
void transfer_track(struct transfer *transfer, ferry_link *owners_list);

/* Post notice when the transfer has finished: at once if it has. */
void transfer_notify(struct transfer *transfer, struct notice *notice);

/* Once it is done: pass on what it read for devices that only torch reaches. Gives 0, or raises. */
int transfer_deliver(struct transfer *transfer);

/* Give the memory back. The request must be done, or never started. May be repeated. */
void transfer_end_loans(struct transfer *transfer);

void transfer_release(struct transfer *transfer);

/* The serial that the next transfer to be tracked will get. */
uint64_t transfers_next_serial(void);

/* Whether all on an owner's list that were tracked before serial are done. */
bool transfers_done_before(const ferry_link *owners_list, uint64_t serial);

/*
 * End the loans of those on an owner's list that are done, even if no worker has said so yet.
 * Gives -1 if an exception is set: the caller's own, or else that of a failed delivery.
 */
int transfers_end_done_loans(ferry_link *owners_list);

/* End the loans of every transfer that workers have reported, at constant cost for each. */
void transfers_reap(void);

/* Stop workers from asking the interpreter to reap, since it is about to go away. */
void transfers_stop_scheduling(void);

int transfers_init(void);

#endif
