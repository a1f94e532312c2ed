/*
 * Making Python's signal handlers wait until some state is whole again.
 *
 * Blocking a signal would only send it to another thread, and Python would still run the handler
 * on this one. So each handler is swapped for one that takes a note.
 */
#include "parts.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "errors.h"

/* The C half of the signal module: the Python half could be interrupted. */
static PyObject *get_handler, *set_handler, *default_int_handler;
static PyObject *note_handler;

static unsigned depth;
static PyObject *originals[NSIG];
static bool pending[NSIG];

/* The only one that runs handlers. */
static bool on_main_thread(void)
{
    return syscall(SYS_gettid) == getpid();
}

static PyObject *note(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number;
    PyObject *frame;
    if (!PyArg_ParseTuple(args, "iO", &number, &frame))
        return NULL;
    if (number < 1 || number >= NSIG || !originals[number])
        return PyErr_Format(PyExc_ValueError, "signal %d was not deferred", number);
    if (depth == 0) /* Its handler is about to be put back, or this is a forked child. */
        return PyObject_CallObject(originals[number], args);
    pending[number] = true;
    return Py_NewRef(Py_None);
}

/* Gives the old one. The system's action stays as it is, with its flags and any C handler. */
static PyObject *swap_handler(int number, PyObject *handler)
{
    struct sigaction action;
    if (PyErr_CheckSignals() < 0)
        return NULL;
    if (sigaction(number, NULL, &action) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *old = PyObject_CallFunction(set_handler, "iO", number, handler);
    if (old)
        sigaction(number, &action, NULL);
    return old;
}

static int defer(int number)
{
    PyObject *handler = PyObject_CallFunction(get_handler, "i", number);
    if (!handler)
        return -1;
    const bool is_due =
        PyCallable_Check(handler) && handler != default_int_handler && handler != note_handler;
    Py_DECREF(handler);
    if (!is_due)
        return 0;
    PyObject *old = swap_handler(number, note_handler);
    if (!old)
        return -1;
    if (old == note_handler) {
        Py_DECREF(old);
        return 0;
    }
    PyObject *stale = originals[number];
    originals[number] = old;
    Py_XDECREF(stale);
    return 0;
}

static int restore(int number)
{
    if (!originals[number])
        return 0;
    PyObject *handler = PyObject_CallFunction(get_handler, "i", number);
    if (handler == note_handler) { /* Otherwise the program has set another since. */
        PyObject *original = Py_NewRef(originals[number]);
        Py_DECREF(handler);
        handler = swap_handler(number, original);
        Py_DECREF(original);
    }
    const int rc = handler ? 0 : -1;
    Py_XDECREF(handler);
    return rc;
}

static int deliver(int number)
{
    if (!pending[number])
        return 0;
    pending[number] = false;
    PyObject *handler = PyObject_CallFunction(get_handler, "i", number);
    if (!handler)
        return -1;
    int rc = 0;
    if (PyCallable_Check(handler)) {
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        PyObject *result = PyObject_CallFunction(handler, "iO", number, frame ? frame : Py_None);
        rc = result ? 0 : -1;
        Py_XDECREF(result);
    } else {
        (void)raise(number);
    }
    Py_DECREF(handler);
    return rc;
}

/* Gives -1 if an exception is set: the caller's own, or else the first that a handler raised. */
static int resume(void)
{
    if (depth > 0 && --depth > 0)
        return 0;
    saved_error first = save_error();
    for (int number = 1; number < NSIG; number++)
        for (int tries = 0; tries < 2 && restore(number) < 0; tries++)
            keep_first_error(&first);
    for (int number = 1; number < NSIG; number++)
        if (deliver(number) < 0)
            keep_first_error(&first);
    restore_error(first);
    return first.type ? -1 : 0;
}

static PyObject *defer_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (!on_main_thread() || depth++ > 0)
        return Py_NewRef(Py_None);
    for (int number = 1; number < NSIG; number++) {
        if (defer(number) < 0) {
            resume();
            return NULL;
        }
    }
    return Py_NewRef(Py_None);
}

static PyObject *resume_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return on_main_thread() && resume() < 0 ? NULL : Py_NewRef(Py_None);
}

static void forget_parents_signals(void)
{
    depth = 0;
    for (int number = 1; number < NSIG; number++)
        pending[number] = false;
}

static PyMethodDef functions[] = {
    {"defer_signals", defer_signals, METH_NOARGS,
     "defer_signals()\n--\n\n"
     "Make the program's own signal handlers wait. The one for KeyboardInterrupt does not.\n\n"
     "Calls may nest, and do nothing off the main thread."},
    {"resume_signals", resume_signals, METH_NOARGS,
     "resume_signals()\n--\n\nEnd defer_signals(), and run the handlers that have waited."},
    {0},
};

int signals_add_to_module(PyObject *module)
{
    static PyMethodDef definition = {"deferred_handler", note, METH_VARARGS, NULL};
    PyObject *signal_module = PyImport_ImportModule("_signal");
    if (!signal_module)
        return -1;
    get_handler = PyObject_GetAttrString(signal_module, "getsignal");
    set_handler = get_handler ? PyObject_GetAttrString(signal_module, "signal") : NULL;
    default_int_handler =
        set_handler ? PyObject_GetAttrString(signal_module, "default_int_handler") : NULL;
    Py_DECREF(signal_module);
    note_handler = default_int_handler ? PyCFunction_New(&definition, NULL) : NULL;
    if (!note_handler)
        return -1;
    if (pthread_atfork(NULL, NULL, forget_parents_signals) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
