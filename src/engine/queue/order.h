/*
 * The order of one file's requests. Only the oldest few hundred are admitted, and an admitted
 * request runs once no earlier one conflicts with it. So the cost of ordering does not grow
 * with the number waiting. Call with the engine locked.
 */
#ifndef FERRY_ENGINE_QUEUE_ORDER_H
#define FERRY_ENGINE_QUEUE_ORDER_H

#include "engine/core/file.h"
#include "engine/core/request.h"

/* Called for each request that becomes free to run. */
typedef void ferry_on_runnable(ferry_request *request);

void ferry_order_reset(ferry_file *file);
void ferry_order_add(ferry_request *request, ferry_on_runnable *run);
void ferry_order_remove(ferry_request *request, ferry_on_runnable *run);

/* The sequence number of the oldest unfinished request, or UINT64_MAX. */
uint64_t ferry_order_oldest(const ferry_file *file);

/* What the file's runnable writes need, taken together. */
typedef struct ferry_demand {
    uint64_t begin, end, bytes;
} ferry_demand;
ferry_demand ferry_order_write_demand(const ferry_file *file);

#endif
