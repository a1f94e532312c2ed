/* Each part adds its types and functions to the module. Gives 0, or -1 with an exception set. */
#ifndef FERRY_PARTS_H
#define FERRY_PARTS_H

#include <Python.h>

int adamw_add_to_module(PyObject *module);
int buffer_add_to_module(PyObject *module);
int checkpoint_add_to_module(PyObject *module);
int checkpoint_writer_add_to_module(PyObject *module);
int checksum_add_to_module(PyObject *module);
int copy_add_to_module(PyObject *module);
int engine_add_to_module(PyObject *module);
int file_add_to_module(PyObject *module);
int gpu_add_to_module(PyObject *module);
int guard_add_to_module(PyObject *module);
int items_add_to_module(PyObject *module);
int mailbox_add_to_module(PyObject *module);
int request_add_to_module(PyObject *module);
int saving_add_to_module(PyObject *module);
int signals_add_to_module(PyObject *module);
int store_add_to_module(PyObject *module);
int writer_add_to_module(PyObject *module);

#endif
