/* What the engine's clients can do with a request, beyond the public calls. */
#ifndef FERRY_ENGINE_API_REQUEST_H
#define FERRY_ENGINE_API_REQUEST_H

#include "tensorferry.h"

/* Add a reference, for ferry_request_free() to drop. Returns request. */
ferry_request *ferry_request_retain(ferry_request *request);

/* None of the rest counts as reporting a failure. */

/* Returns whether it finished in time. */
bool ferry_request_wait_quietly(ferry_request *request, int64_t timeout_ns);

/* It may still be running. */
bool ferry_request_has_failed(const ferry_request *request);

/* Whether it is a finished write that failed, was not cancelled, and that nobody waited for. */
bool ferry_request_needs_report(const ferry_request *request);

#endif
