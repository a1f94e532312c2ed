#include "waiting.h"
#include "os/wait.h"

#include <errno.h>

int wait_interruptibly(timed_wait wait, void *subject, int64_t timeout_ns)
{
    /* Look first: getting the GIL back from a busy thread takes milliseconds. */
    int rc = wait(subject, 0);
    if (rc != -ETIMEDOUT)
        return rc;

    int64_t deadline_ns = timeout_ns == FERRY_FOREVER ? INT64_MAX : ferry_now_ns() + timeout_ns;
    for (int64_t left_ns; rc == -ETIMEDOUT && (left_ns = deadline_ns - ferry_now_ns()) > 0;) {
        if (PyErr_CheckSignals() < 0)
            return WAIT_INTERRUPTED;
        PyThreadState *thread = PyEval_SaveThread();
        rc = wait(subject, left_ns < WAIT_SLICE_NS ? left_ns : WAIT_SLICE_NS);
        PyEval_RestoreThread(thread);
    }
    return rc;
}

static int wait_for_outcome(void *request, int64_t timeout_ns)
{
    return ferry_request_wait(request, timeout_ns);
}

int wait_for_request(ferry_request *request, int64_t timeout_ns)
{
    return wait_interruptibly(wait_for_outcome, request, timeout_ns);
}
