#include "store_keys.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "waiting.h"

enum { BYTES = 'b', TEXT = 's', LITERAL = 'r', DEEPEST_TUPLE = 32 };

/* The same key in exact built-in types, so that its repr() can be read back. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static PyObject *plain_copy(PyObject *key, int depth)
{
    if (PyUnicode_Check(key))
        return PyUnicode_FromObject(key);
    if (PyBytes_Check(key))
        return PyBytes_FromObject(key);
    if (!PyTuple_Check(key))
        return PyIndex_Check(key)
                   ? PyNumber_Index(key)
                   : raise_wrong_type("a key must be a str, bytes, int or a tuple of them", key);
    if (depth == DEEPEST_TUPLE)
        return PyErr_Format(PyExc_ValueError, "a key's tuples may be %d deep", DEEPEST_TUPLE);
    PyObject *copy = PyTuple_New(PyTuple_Size(key));
    for (Py_ssize_t i = 0; copy && i < PyTuple_Size(key); i++) {
        PyObject *item = plain_copy(PyTuple_GetItem(key, i), depth + 1);
        if (!item || PyTuple_SetItem(copy, i, item) < 0)
            Py_CLEAR(copy);
    }
    return copy;
}

static PyObject *contents_of(PyObject *key, char *letter)
{
    *letter = PyBytes_Check(key) ? BYTES : PyUnicode_Check(key) ? TEXT : LITERAL;
    if (*letter == BYTES)
        return Py_NewRef(key);
    if (*letter == TEXT)
        return PyUnicode_AsEncodedString(key, "utf-8", "surrogatepass");
    PyObject *plain = plain_copy(key, 0);
    PyObject *text = plain ? PyObject_ASCII(plain) : NULL;
    PyObject *contents = text ? PyUnicode_AsUTF8String(text) : NULL;
    Py_XDECREF(text);
    Py_XDECREF(plain);
    return contents;
}

int store_key_encode(PyObject *object, store_key *key)
{
    PyObject *contents = contents_of(object, &key->data[0]);
    if (!contents)
        return -1;
    const size_t size = (size_t)PyBytes_Size(contents);
    const bool fits = size < sizeof key->data;
    if (fits)
        memcpy(key->data + 1, PyBytes_AsString(contents), size);
    else
        PyErr_Format(PyExc_ValueError, "a key may have %zu bytes, not %zu", sizeof key->data - 1,
                     size);
    key->size = size + 1;
    Py_DECREF(contents);
    return fits ? 0 : -1;
}

static PyObject *decode(const char *data, size_t size, PyObject *literal_eval)
{
    const Py_ssize_t length = (Py_ssize_t)size - 1;
    if (data[0] == TEXT)
        return PyUnicode_DecodeUTF8(data + 1, length, "surrogatepass");
    PyObject *contents = data[0] == LITERAL ? PyUnicode_FromStringAndSize(data + 1, length)
                                            : PyBytes_FromStringAndSize(data + 1, length);
    if (!contents || data[0] != LITERAL)
        return contents;
    PyObject *key = PyObject_CallFunctionObjArgs(literal_eval, contents, NULL);
    Py_DECREF(contents);
    return key;
}

/* Runs under the store's lock, where no Python code may. */
static int append_record(const void *key, size_t size, void *stream)
{
    const bool is_written =
        !size || (fwrite(&size, sizeof size, 1, stream) && fwrite(key, size, 1, stream));
    return is_written ? 0 : -ENOMEM;
}

static PyObject *decode_records(const char *records, size_t total)
{
    PyObject *ast = PyImport_ImportModule("ast");
    PyObject *literal_eval = ast ? PyObject_GetAttrString(ast, "literal_eval") : NULL;
    PyObject *keys = literal_eval ? PyList_New(0) : NULL;
    for (size_t at = 0, size = 0; keys && at < total; at += sizeof size + size) {
        memcpy(&size, records + at, sizeof size);
        PyObject *key = decode(records + at + sizeof size, size, literal_eval);
        if (!key || PyList_Append(keys, key) < 0)
            Py_CLEAR(keys);
        Py_XDECREF(key);
    }
    Py_XDECREF(literal_eval);
    Py_XDECREF(ast);
    return keys;
}

PyObject *store_keys_list(ferry_store *store)
{
    char *records = NULL;
    size_t total = 0;
    FILE *stream = open_memstream(&records, &total);
    if (!stream)
        return PyErr_NoMemory();
    int rc = WITHOUT_GIL(ferry_store_each_key(store, append_record, stream));
    if (fclose(stream) != 0 && rc == 0)
        rc = -ENOMEM;
    PyObject *keys = rc == -ENOMEM ? PyErr_NoMemory()
                     : rc < 0      ? raise_last_store_error()
                                   : decode_records(records, total);
    free(records);
    return keys;
}
