#include "waiting.h"

#include <errno.h>
#include <tensorferry.h>
#include <time.h>

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int wait_interruptibly(timed_wait wait, void *subject, int64_t timeout_ns)
{
    /* Look first: getting the GIL back from a busy thread takes milliseconds. */
    int rc = wait(subject, 0);
    if (rc != -ETIMEDOUT)
        return rc;

    int64_t deadline_ns = timeout_ns == FERRY_FOREVER ? INT64_MAX : now_ns() + timeout_ns;
    for (int64_t left_ns; rc == -ETIMEDOUT && (left_ns = deadline_ns - now_ns()) > 0;) {
        if (PyErr_CheckSignals() < 0)
            return WAIT_INTERRUPTED;
        PyThreadState *thread = PyEval_SaveThread();
        rc = wait(subject, left_ns < WAIT_SLICE_NS ? left_ns : WAIT_SLICE_NS);
        PyEval_RestoreThread(thread);
    }
    return rc;
}
