/* Finding an object's memory, and keeping it in place while the engine uses it. */
#ifndef FERRY_BORROW_H
#define FERRY_BORROW_H

#include "loan.h"

/*
 * Point segment's data, size and layout at the memory of a buffer, a torch tensor or a DLPack
 * producer. Gives 0, or -1 with an exception set. Either way, follow it with loan_end() once the
 * memory is out of use, and with segment_free_layout().
 */
int borrow_memory(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment);

/* Likewise for contiguous host memory only, which leaves no layout to free. */
int borrow_plain(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment);

/*
 * The short way for a torch tensor in host memory that the caller has just allocated, so that it is
 * contiguous and nobody can resize it. Gives 1; 0 for any other object; or -1 with an exception
 * set.
 */
int borrow_new_tensor(PyObject *object, struct loan *loan, ferry_segment *segment);

/* Borrow room for exactly count checksums. Gives 0, or -1 with an exception set. */
int borrow_checksums(PyObject *object, size_t count, struct loan *loan, uint32_t **checksums);

#endif
