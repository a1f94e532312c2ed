/* What File and Stream share as the new contents of a path. */
#ifndef NATIVE_SAVING_H
#define NATIVE_SAVING_H

#include <Python.h>
#include <tensorferry.h>

/* The open flags for a save's arguments. Gives 0, or -1 with an exception set. */
int parse_save_flags(int durable, PyObject *atomic, int follow, unsigned *flags);

/*
 * Call it as a save starts, and with may_raise once it has succeeded: a warning that the program
 * turns into an error must not cost the file. Gives 0, or -1 with an exception set.
 */
int warn_if_not_atomic(PyObject *path, const ferry_save_info *info, bool may_raise);

#endif
