/* One request that stands for several, on any files of one engine. */
#ifndef FERRY_ENGINE_API_GROUP_H
#define FERRY_ENGINE_API_GROUP_H

#include "plan/plan.h"
#include "tensorferry.h"

/*
 * Make a group with room for capacity parts, or NULL if memory is short. Add the parts, then
 * start it; until then it may only be freed.
 *
 * source is NULL, or a group that writes the very bytes that this one reads, and was submitted
 * first. If that one does not succeed, this one fails with -EIO.
 */
ferry_request *ferry_group_create(ferry_engine *engine, ferry_intent intent, size_t capacity,
                                  ferry_request *source);

/* Takes over the caller's reference to part. */
void ferry_group_add(ferry_request *group, ferry_request *part);

/*
 * Once all parts have succeeded, check(context) gives the outcome: 0, or a recorded error. It runs
 * with the engine locked. release(context) is called when the group is freed, on any thread.
 */
void ferry_group_set_check(ferry_request *group, int (*check)(void *context),
                           void (*release)(void *context), void *context);

/* If status is not 0, cancel the parts, and end with it and this thread's latest error. */
void ferry_group_start(ferry_request *group, int status);

/* The rest is for request.c. */

uint64_t ferry_group_bytes_moved(const ferry_request *group);
bool ferry_group_cancel(ferry_request *group);

/* In a forked child, end the group: its parts have ended there without telling it. */
void ferry_group_notice_fork(ferry_request *group);

#endif
