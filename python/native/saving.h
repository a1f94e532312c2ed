/* What File and Stream share as the new contents of a path. */
#ifndef NATIVE_SAVING_H
#define NATIVE_SAVING_H

#include <Python.h>
#include <tensorferry.h>

/* The open flags for a save's arguments. Gives 0, or -1 with an exception set. */
int parse_save_flags(int durable, PyObject *atomic, int follow, unsigned *flags);

/*
 * Warn of a save that was not atomic, once it has ended: a warning that is raised must not cost
 * the file, nor hide why a save failed (rc is -1) or was discarded. Gives rc, or -1.
 */
int warn_if_not_atomic(PyObject *path, const ferry_save_info *info, int rc, bool is_discarded);

#endif
