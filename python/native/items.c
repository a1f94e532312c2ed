/* Casting and rearranging the items in plain buffers, for work that imports no array library. */
#include "parts.h"

#include <stdlib.h>

#include "base/error.h"
#include "errors.h"
#include "memory/cast.h"
#include "memory/strided.h"
#include "waiting.h"

static PyObject *cast_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer into, source;
    const char *into_dtype, *dtype;
    if (!PyArg_ParseTuple(args, "w*sy*s:cast_items", &into, &into_dtype, &source, &dtype))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const int64_t overflows =
        ferry_cast(into.buf, (size_t)into.len, into_dtype, source.buf, (size_t)source.len, dtype);
    PyEval_RestoreThread(thread);
    PyObject *result = overflows < 0 ? raise_last_store_error() : PyLong_FromLongLong(overflows);
    PyBuffer_Release(&source);
    PyBuffer_Release(&into);
    return result;
}

typedef struct numbers {
    size_t count;
    int64_t values[FERRY_MAX_DIMENSIONS];
} numbers;

static int parse_numbers(PyObject *iterable, void *result)
{
    numbers *list = result;
    PyObject *tuple = PySequence_Tuple(iterable);
    if (!tuple)
        return 0;
    list->count = (size_t)PyTuple_Size(tuple);
    if (list->count > FERRY_MAX_DIMENSIONS)
        PyErr_Format(PyExc_ValueError, "there may be %d dimensions at most", FERRY_MAX_DIMENSIONS);
    for (size_t i = 0; !PyErr_Occurred() && i < list->count; i++)
        list->values[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, (Py_ssize_t)i));
    Py_DECREF(tuple);
    return !PyErr_Occurred();
}

static int lay_out(const Py_buffer *memory, ferry_layout layout, const numbers *strides,
                   size_t size, bool is_destination, ferry_strided **strided)
{
    if (strides->count != layout.dimensions)
        return ferry_argument_error(-EINVAL, NULL, "each dimension needs a stride");
    layout.strides = strides->values;
    const int rc = ferry_strided_create(&layout, size, is_destination, strided);
    int64_t lowest = 0, end = (int64_t)size;
    if (*strided)
        ferry_strided_extent(*strided, &lowest, &end);
    return rc == 0 && (lowest < 0 || end < 0 || end > memory->len)
               ? ferry_argument_error(-EINVAL, NULL, "the items lie outside their buffer")
               : rc;
}

static PyObject *copy_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer into, source;
    numbers into_strides, strides, shape;
    unsigned char item_size, sign_bytes;
    if (!PyArg_ParseTuple(args, "w*O&y*O&O&bb:copy_items", &into, parse_numbers, &into_strides,
                          &source, parse_numbers, &strides, parse_numbers, &shape, &item_size,
                          &sign_bytes))
        return NULL;
    size_t size = item_size; /* ferry_strided_create() sees whether this overflows. */
    for (size_t i = 0; i < shape.count; i++)
        size *= (size_t)shape.values[i];
    ferry_layout layout = {
        .item_size = item_size, .dimensions = shape.count, .shape = shape.values};
    ferry_strided *to = NULL, *from = NULL;
    int rc = lay_out(&into, layout, &into_strides, size, true, &to);
    layout.sign_bytes = sign_bytes;
    if (rc == 0)
        rc = lay_out(&source, layout, &strides, size, false, &from);
    if (rc == 0)
        rc = WITHOUT_GIL(ferry_strided_copy(to, into.buf, from, source.buf, size));
    PyObject *result = rc < 0 ? raise_last_store_error() : Py_NewRef(Py_None);
    free(from);
    free(to);
    PyBuffer_Release(&source);
    PyBuffer_Release(&into);
    return result;
}

static PyMethodDef functions[] = {
    {"cast_items", cast_items, METH_VARARGS,
     "cast_items(into, into_dtype, source, dtype, /)\n--\n\n"
     "Cast floats, and say how many finite ones became infinite."},
    {"copy_items", copy_items, METH_VARARGS,
     "copy_items(into, into_strides, source, strides, shape, item_size, sign_bytes, /)\n--\n\n"
     "Copy an array to another layout. Strides count bytes."},
    {0},
};

int items_add_to_module(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
