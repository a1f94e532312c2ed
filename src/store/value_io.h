/* Moving one value between memory and its place, as one request. */
#ifndef FERRY_STORE_VALUE_IO_H
#define FERRY_STORE_VALUE_IO_H

#include "plan/plan.h"
#include "store/space.h"

/* Check the caller's description as a whole, before it is cut up. */
int ferry_value_io_check(const ferry_segment *memory, bool is_destination);

/*
 * For a read, put is the request that wrote the value, or NULL if that is known to have succeeded.
 * If this returns an error, nothing has been touched.
 */
int ferry_value_io_start(ferry_engine *engine, ferry_intent intent, const ferry_place *place,
                         const ferry_segment *memory, ferry_request *put, ferry_request **request);

#endif
