/* Finding an object's memory, and keeping it in place while the engine uses it. */
#ifndef NATIVE_BORROW_H
#define NATIVE_BORROW_H

#include <Python.h>
#include <stdbool.h>
#include <tensorferry.h>

/* What keeps borrowed memory alive. Starts zeroed, and must not move: a view points into itself. */
struct loan {
    Py_buffer view;
    PyObject *owner;
    bool is_relayed; /* owner.deliver() passes what was read on to the real destination. */
};

/*
 * Point segment's data, size and layout at the memory of a buffer, a torch tensor or a DLPack
 * producer. Gives 0, or -1 with an exception set. Either way, follow it with loan_end() once the
 * memory is out of use, and with segment_free_layout().
 */
int borrow_memory(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment);

/* May run any Python code, so no exception may be set. */
void loan_end(struct loan *loan);

void segment_free_layout(ferry_segment *segment);

/* The rest is shared between the ways of borrowing. */

typedef struct strided_items {
    size_t item_size;
    size_t dimensions;
    uint64_t sign_bytes;
    int64_t shape[FERRY_MAX_DIMENSIONS];
    int64_t strides[FERRY_MAX_DIMENSIONS];
} strided_items;

int strided_items_init(strided_items *items, size_t item_size, Py_ssize_t dimensions);

/* Set segment's size, and its layout unless the items are one plain run of bytes. */
int segment_set_items(ferry_segment *segment, const strided_items *items);

/* Say that the segment is CUDA memory, in use by stream. Comes after segment_set_items(). */
int segment_set_cuda(ferry_segment *segment, void *stream);

int refuse_read_only(PyObject *object);

int borrow_dlpack(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment);

#endif
