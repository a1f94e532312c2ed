/* Copying memory, for snapshots. */
#include "parts.h"

#include "borrow.h"
#include "waiting.h"

static int borrow_pair(PyObject *pair, struct loan loans[2], ferry_copy_range *range)
{
    PyObject *into_object, *source_object;
    ferry_segment into = {0}, source = {0};
    if (!PyArg_Parse(pair, "(OO)", &into_object, &source_object) ||
        borrow_plain(into_object, true, &loans[0], &into) < 0 ||
        borrow_plain(source_object, false, &loans[1], &source) < 0)
        return -1;
    if (into.size != source.size) {
        PyErr_Format(PyExc_ValueError, "cannot copy %zu bytes into %zu", source.size, into.size);
        return -1;
    }
    *range = (ferry_copy_range){into.data, source.data, source.size};
    return 0;
}

static int copy_pairs(PyObject *pairs, size_t count, struct loan *loans, ferry_copy_range *ranges)
{
    for (size_t i = 0; i < count; i++)
        if (borrow_pair(PyTuple_GetItem(pairs, (Py_ssize_t)i), &loans[2 * i], &ranges[i]) < 0)
            return -1;
    int rc = WITHOUT_GIL(ferry_copy_many(ranges, count));
    if (rc < 0)
        PyErr_SetString(PyExc_ValueError, ferry_last_error()->message);
    return rc;
}

static PyObject *copy_many(PyObject *Py_UNUSED(module), PyObject *iterable)
{
    PyObject *pairs = PySequence_Tuple(iterable);
    if (!pairs)
        return NULL;
    const size_t count = (size_t)PyTuple_Size(pairs);
    struct loan *loans = PyMem_Calloc(2 * count, sizeof *loans);
    ferry_copy_range *ranges = PyMem_Calloc(count, sizeof *ranges);
    int rc = -1;
    if (loans && ranges) {
        rc = copy_pairs(pairs, count, loans, ranges);
        loans_end(loans, 2 * count);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(ranges);
    PyMem_Free(loans);
    Py_DECREF(pairs);
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"copy_many", copy_many, METH_O,
     "copy_many(pairs, /)\n--\n\nCopy each (into, source) of contiguous host memory."},
    {0},
};

int copy_add_to_module(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
