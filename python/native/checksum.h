/* CRC-32, for the file formats. */
#ifndef NATIVE_CHECKSUM_H
#define NATIVE_CHECKSUM_H

#include <Python.h>

#include "borrow.h"

/* Borrow room for exactly count checksums. Gives 0, or -1 with an exception set. */
int borrow_checksums(PyObject *object, size_t count, struct loan *loan, uint32_t **checksums);

int checksum_add_to_module(PyObject *module);

#endif
