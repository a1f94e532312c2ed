/* CRC-32, for the file formats. */
#include "parts.h"

#include <tensorferry.h>

#include "arguments.h"
#include "os/page_cache.h"

/* Below this, giving up the GIL costs more than the work. */
enum { WORTH_RELEASING_GIL = 1 << 16 };

static PyObject *continue_crc(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer view;
    unsigned crc = 0;
    if (!PyArg_ParseTuple(args, "y*|I:crc32", &view, &crc))
        return NULL;
    PyThreadState *thread = view.len >= WORTH_RELEASING_GIL ? PyEval_SaveThread() : NULL;
    crc = ferry_crc32(crc, view.buf, (size_t)view.len);
    if (thread)
        PyEval_RestoreThread(thread);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *continue_crc_of_mapping(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer view;
    unsigned crc = 0;
    if (!PyArg_ParseTuple(args, "y*I:crc32_of_mapping", &view, &crc))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const bool is_readable = ferry_page_cache_populate(view.buf, (size_t)view.len);
    if (is_readable)
        crc = ferry_crc32(crc, view.buf, (size_t)view.len);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&view);
    return is_readable ? PyLong_FromUnsignedLong(crc) : Py_NewRef(Py_None);
}

static PyObject *combine_crcs(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned first, second;
    PyObject *size_object;
    uint64_t size;
    if (!PyArg_ParseTuple(args, "IIO:crc32_combine", &first, &second, &size_object) ||
        parse_byte_count(size_object, "second_size", &size) < 0)
        return NULL;
    return PyLong_FromUnsignedLong(ferry_crc32_combine(first, second, size));
}

static PyMethodDef functions[] = {
    {"crc32", continue_crc, METH_VARARGS,
     "crc32(data, crc=0, /)\n--\n\nContinue the CRC-32 of zip and zlib over contiguous bytes."},
    {"crc32_of_mapping", continue_crc_of_mapping, METH_VARARGS,
     "crc32_of_mapping(data, crc, /)\n--\n\n"
     "As crc32, for part of a mapped file. None if its pages can't be faulted in safely."},
    {"crc32_combine", combine_crcs, METH_VARARGS,
     "crc32_combine(first, second, second_size, /)\n--\n\n"
     "The CRC-32 of two runs of bytes, one after the other, from that of each."},
    {0},
};

int checksum_add_to_module(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
