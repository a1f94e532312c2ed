#include "saving.h"

#include "borrow.h"
#include "errors.h"
#include "parts.h"
#include "waiting.h"

int parse_save_flags(int durable, PyObject *atomic, int follow, unsigned *flags)
{
    if (atomic != Py_None && !PyBool_Check(atomic)) {
        raise_wrong_type("atomic must be None, True or False", atomic);
        return -1;
    }
    *flags = (durable ? 0 : FERRY_OPEN_NOT_DURABLE) | (follow ? FERRY_OPEN_FOLLOW : 0) |
             (atomic == Py_True ? FERRY_OPEN_ATOMIC : 0) |
             (atomic == Py_False ? FERRY_OPEN_IN_PLACE : 0);
    return 0;
}

int warn_if_not_atomic(PyObject *path, const ferry_save_info *info, bool may_raise)
{
    if (!info->obstacle)
        return 0;
    PyObject *module = PyImport_ImportModule("tensorferry._not_atomic");
    PyObject *result = module
                           ? PyObject_CallMethod(module, "warn_once", "Osii", path, info->obstacle,
                                                 (int)info->is_mount_wide, (int)may_raise)
                           : NULL;
    Py_XDECREF(module);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *is_local(PyObject *Py_UNUSED(module), PyObject *path)
{
    PyObject *encoded_path;
    if (!PyUnicode_FSConverter(path, (void *)&encoded_path))
        return NULL;
    ferry_directory_info info = {.struct_size = sizeof info};
    const char *text = PyBytes_AsString(encoded_path);
    int rc = WITHOUT_GIL(ferry_directory_get_info(text, 0, &info));
    PyObject *result = rc < 0 ? raise_last_error(path) : PyBool_FromLong(info.is_local);
    Py_DECREF(encoded_path);
    return result;
}

static PyObject *check_source(PyObject *Py_UNUSED(module), PyObject *source)
{
    struct loan loan = {0};
    ferry_segment segment = {0};
    const int rc = borrow_memory(source, false, &loan, &segment);
    segment_free_layout(&segment);
    loans_end(&loan, 1);
    return rc < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"check_source", check_source, METH_O,
     "check_source(source, /)\n--\n\nRaise if this is nothing that can be written."},
    {"is_local", is_local, METH_O,
     "is_local(directory, /)\n--\n\n"
     "Whether only this host can use a directory, so that its locks bind every user."},
    {0},
};

int saving_add_to_module(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
