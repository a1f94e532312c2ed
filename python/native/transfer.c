#include "transfer.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "errors.h"

/* Workers share only these atomics with Python threads, so there is no lock for fork to strand. */
static _Atomic(struct transfer *) finished;
static atomic_bool reap_scheduled;
static atomic_bool scheduling_stopped;
static atomic_uint threads_scheduling;

static uint64_t next_serial;

/* Takes the place of a transfer's notices once they have been posted. */
static struct notice all_posted;

struct transfer *transfer_create(size_t loan_count, bool is_write)
{
    struct transfer *created = PyMem_Calloc(1, sizeof *created + loan_count * sizeof(struct loan));
    if (!created) {
        PyErr_NoMemory();
        return NULL;
    }
    ferry_list_init(&created->in_owner);
    created->users = 1;
    created->is_write = is_write;
    created->loan_count = loan_count;
    return created;
}

int transfer_borrow(struct transfer *transfer, size_t index, PyObject *object,
                    ferry_segment *segment)
{
    struct loan *loan = &transfer->loans[index];
    if (borrow_memory(object, !transfer->is_write, loan, segment) < 0)
        return -1;
    transfer->size += segment->size;
    if (!loan->is_host_bounce)
        return 0;
    if (!transfer->host_bounces && !(transfer->host_bounces = PyList_New(0)))
        return -1;
    return PyList_Append(transfer->host_bounces, loan->owner);
}

static int reap_on_main_thread(void *Py_UNUSED(context))
{
    atomic_store(&reap_scheduled, false);
    transfers_reap();
    return 0;
}

/* Frees a dropped request's memory even if the program never calls us again. Needs no GIL. */
static void schedule_reap(void)
{
    if (atomic_exchange(&reap_scheduled, true))
        return;
    atomic_fetch_add(&threads_scheduling, 1);
    if (!atomic_load(&scheduling_stopped) && Py_AddPendingCall(reap_on_main_thread, NULL) < 0)
        atomic_store(&reap_scheduled, false);
    atomic_fetch_sub(&threads_scheduling, 1);
}

void transfers_stop_scheduling(void)
{
    atomic_store(&scheduling_stopped, true);
    while (atomic_load(&threads_scheduling) > 0)
        sched_yield();
}

/* Runs on a worker. */
static void report_finished(void *context)
{
    struct transfer *self = context;
    for (struct notice *each = atomic_exchange(&self->notices, &all_posted), *next; each;
         each = next) {
        next = each->next;
        notice_post(each);
    }
    self->next_finished = atomic_load(&finished);
    while (!atomic_compare_exchange_weak(&finished, &self->next_finished, self))
        continue;
    schedule_reap();
}

void transfer_track(struct transfer *transfer, ferry_link *owners_list)
{
    ferry_list_move_to_back(owners_list, &transfer->in_owner);
    transfer->serial = next_serial++;
    transfer->users++;
    /* Only a second callback is refused. */
    (void)ferry_request_on_done(transfer->request, report_finished, transfer);
}

void transfer_notify(struct transfer *transfer, struct notice *notice)
{
    notice->next = atomic_load(&transfer->notices);
    while (notice->next != &all_posted)
        if (atomic_compare_exchange_weak(&transfer->notices, &notice->next, notice))
            return;
    notice_post(notice);
}

int transfer_deliver(struct transfer *transfer)
{
    PyObject *bounces = transfer->host_bounces;
    if (!bounces || !transfer->request || ferry_request_wait(transfer->request, 0) < 0)
        return 0;
    for (Py_ssize_t i = 0; i < PyList_Size(bounces); i++) {
        PyObject *result = PyObject_CallMethod(PyList_GetItem(bounces, i), "deliver", NULL);
        if (!result)
            return -1;
        Py_DECREF(result);
    }
    return 0;
}

void transfer_end_loans(struct transfer *transfer)
{
    if (transfer->loan_count == 0) {
        ferry_list_remove(&transfer->in_owner);
        return;
    }
    /* All of this can run finalizers and switch threads, and either may come back here. */
    saved_error pending = save_error();
    if (!transfer->is_given_up && transfer_deliver(transfer) < 0) {
        /* Nobody may ever wait for it, so it stays for its owner to try again and report. */
        PyErr_Clear();
        transfer->users += !transfer->is_overdue;
        transfer->is_overdue = true;
        restore_error(pending);
        return;
    }
    ferry_list_remove(&transfer->in_owner);
    transfer->users -= transfer->is_overdue;
    transfer->is_overdue = false;
    while (transfer->loan_count > 0)
        loan_end(&transfer->loans[--transfer->loan_count]);
    restore_error(pending);
}

void transfer_release(struct transfer *transfer)
{
    if (--transfer->users > 0)
        return;
    transfer_end_loans(transfer);
    Py_XDECREF(transfer->host_bounces);
    ferry_request_free(transfer->request);
    PyMem_Free(transfer);
}

uint64_t transfers_next_serial(void)
{
    return next_serial;
}

bool transfers_done_before(const ferry_link *owners_list, uint64_t serial)
{
    for (const ferry_link *node = owners_list->next; node != owners_list; node = node->next) {
        const struct transfer *each = FERRY_OWNER(node, struct transfer, in_owner);
        if (!ferry_request_done(each->request))
            return each->serial >= serial;
    }
    return true;
}

int transfers_end_done_loans(ferry_link *owners_list)
{
    /* Choose first, since ending a loan lets other threads change the owner's list. */
    ferry_link done = FERRY_EMPTY_LIST(done);
    FERRY_LIST_EACH (node, owners_list) {
        if (ferry_request_done(FERRY_OWNER(node, struct transfer, in_owner)->request))
            ferry_list_move_to_back(&done, node);
    }
    saved_error first = save_error();
    while (!ferry_list_empty(&done)) {
        struct transfer *each = FERRY_OWNER(done.next, struct transfer, in_owner);
        each->users++;
        each->is_given_up = transfer_deliver(each) < 0;
        keep_first_error(&first);
        transfer_end_loans(each);
        transfer_release(each);
    }
    restore_error(first);
    return first.type ? -1 : 0;
}

void transfers_reap(void)
{
    if (!atomic_load(&finished))
        return;
    for (struct transfer *each = atomic_exchange(&finished, NULL), *next; each; each = next) {
        next = each->next_finished;
        transfer_end_loans(each);
        transfer_release(each);
    }
}

static void forget_parents_workers(void)
{
    atomic_store(&threads_scheduling, 0);
    atomic_store(&reap_scheduled, false);
}

int transfers_init(void)
{
    if (pthread_atfork(NULL, NULL, forget_parents_workers) == 0)
        return 0;
    PyErr_NoMemory();
    return -1;
}
