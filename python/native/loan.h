/* Borrowed memory: what keeps it in place, and the segment that describes it. */
#ifndef FERRY_LOAN_H
#define FERRY_LOAN_H

#include <Python.h>
#include <stdbool.h>
#include <tensorferry.h>

/* What keeps borrowed memory alive. Starts zeroed, and must not move: a view points into itself. */
struct loan {
    Py_buffer view;
    PyObject *owner;
    bool is_host_bounce; /* owner.deliver() passes what was read on to the real destination. */
};

/* May run any Python code, so no exception may be set. */
void loan_end(struct loan *loan);

/* End several, keeping any exception that is set. */
void loans_end(struct loan *loans, size_t count);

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

#endif
