/* Python's keys as the library's: a letter for the type, then the contents. */
#ifndef NATIVE_STORE_KEYS_H
#define NATIVE_STORE_KEYS_H

#include <Python.h>
#include <tensorferry.h>

typedef struct store_key {
    size_t size;
    char data[FERRY_MAX_KEY_SIZE];
} store_key;

/* Keys that are equal in Python get the same bytes. Gives 0, or -1 with an exception set. */
int store_key_encode(PyObject *object, store_key *key);

/* A list of the store's keys, oldest first. Releases the GIL meanwhile. */
PyObject *store_keys_list(ferry_store *store);

#endif
