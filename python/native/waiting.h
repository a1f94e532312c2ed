/* Waiting without the GIL, in slices, so that signal handlers run and Ctrl-C gets through. */
#ifndef NATIVE_WAITING_H
#define NATIVE_WAITING_H

#include <Python.h>
#include <stdint.h>
#include <tensorferry.h>

/* Waits up to timeout_ns. Gives 0 or a negative errno; -ETIMEDOUT means "not yet". */
typedef int (*timed_wait)(void *subject, int64_t timeout_ns);

enum { WAIT_INTERRUPTED = 1, WAIT_SLICE_NS = 50000000 };

/* Gives wait's last result, or WAIT_INTERRUPTED with a signal handler's exception set. */
int wait_interruptibly(timed_wait wait, void *subject, int64_t timeout_ns);

/* As wait_interruptibly() on ferry_request_wait(). */
int wait_for_request(ferry_request *request, int64_t timeout_ns);

/* For a call that gives an int, and may wait for a lock or the file system. */
#define WITHOUT_GIL(call)                                                                          \
    __extension__({                                                                                \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        int call_result = (call);                                                                  \
        PyEval_RestoreThread(saved_thread);                                                        \
        call_result;                                                                               \
    })

#endif
