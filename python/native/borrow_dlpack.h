/* As borrow_memory(), for a DLPack producer. */
#ifndef FERRY_BORROW_DLPACK_H
#define FERRY_BORROW_DLPACK_H

#include "loan.h"

int borrow_dlpack(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment);

#endif
