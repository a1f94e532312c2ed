/* tensorferry._native: a thin layer over the public C API, and over the checkpoint parsers. */
#include <Python.h>
#include <tensorferry.h>

#include "file.h"
#include "parts.h"
#include "transfer.h"

static PyObject *finish_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    transfers_stop_scheduling();
    files_drain_at_exit();
    return Py_NewRef(Py_None);
}

static int register_exit_handler(void)
{
    static PyMethodDef definition = {"finish_at_exit", finish_at_exit, METH_NOARGS, NULL};
    PyObject *atexit = PyImport_ImportModule("atexit");
    PyObject *handler = atexit ? PyCFunction_New(&definition, NULL) : NULL;
    PyObject *result = handler ? PyObject_CallMethod(atexit, "register", "O", handler) : NULL;
    int rc = result ? 0 : -1;
    Py_XDECREF(result);
    Py_XDECREF(handler);
    Py_XDECREF(atexit);
    return rc;
}

static void close_files(PyObject *Py_UNUSED(capsule))
{
    transfers_stop_scheduling(); /* An exit handler that imports us is too late to add another. */
    files_close_at_exit();
}

/*
 * Exit handlers that are older than ours run after it, and finalizers later still. Both may write.
 * sys is emptied after the program's modules, and loses its private names before its stderr.
 */
static int close_files_last(void)
{
    static char unused;
    PyObject *capsule = PyCapsule_New(&unused, NULL, close_files);
    const int rc = capsule ? PySys_SetObject("_tensorferry_open_files", capsule) : -1;
    Py_XDECREF(capsule);
    return rc;
}

static PyModuleDef module_definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "tensorferry._native",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&module_definition);
    if (!module)
        return NULL;
    static int (*const parts[])(PyObject *) = {
        adamw_add_to_module,      buffer_add_to_module,
        checkpoint_add_to_module, checkpoint_writer_add_to_module,
        checksum_add_to_module,   copy_add_to_module,
        engine_add_to_module,     file_add_to_module,
        gpu_add_to_module,        guard_add_to_module,
        items_add_to_module,      mailbox_add_to_module,
        request_add_to_module,    saving_add_to_module,
        signals_add_to_module,    store_add_to_module,
        writer_add_to_module,     NULL};
    int rc = PyModule_AddStringConstant(module, "__version__", ferry_version());
    for (size_t i = 0; rc >= 0 && parts[i]; i++)
        rc = parts[i](module);
    if (rc < 0 || transfers_init() < 0 || register_exit_handler() < 0 || close_files_last() < 0)
        Py_CLEAR(module);
    return module;
}
