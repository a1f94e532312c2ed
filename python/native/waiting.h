/* Waiting without the GIL, in slices, so that signal handlers run and Ctrl-C gets through. */
#ifndef NATIVE_WAITING_H
#define NATIVE_WAITING_H

#include <Python.h>
#include <stdint.h>

/* Waits up to timeout_ns. Gives 0 or a negative errno; -ETIMEDOUT means "not yet". */
typedef int (*timed_wait)(void *subject, int64_t timeout_ns);

enum { WAIT_INTERRUPTED = 1, WAIT_SLICE_NS = 50000000 };

/* Gives wait's last result, or WAIT_INTERRUPTED with a signal handler's exception set. */
int wait_interruptibly(timed_wait wait, void *subject, int64_t timeout_ns);

#endif
