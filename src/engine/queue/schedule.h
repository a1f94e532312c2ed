/*
 * Handing requests out to workers as jobs, and taking each through its phases. Drives take
 * turns, and on each drive the oldest request goes first, for a turn. Call with the engine locked.
 *
 * Requests that finish are put on a list, for ferry_requests_notify() after unlocking.
 */
#ifndef FERRY_ENGINE_QUEUE_SCHEDULE_H
#define FERRY_ENGINE_QUEUE_SCHEDULE_H

#include "engine/core/callbacks.h"
#include "engine/core/job.h"

void ferry_schedule_reset(ferry_engine *engine);
ferry_run_queue *ferry_schedule_run_queue(ferry_engine *engine, dev_t device);

void ferry_schedule_add(ferry_request *request, ferry_link *finished);
void ferry_schedule_cancel(ferry_request *request, ferry_link *finished);

/* Fill in the next job. Returns false if there is none. */
bool ferry_schedule_take(ferry_engine *engine, ferry_job *job);

/* Take a runnable request's one span as a single job. Return the job, or put the request back. */
void ferry_schedule_take_whole(ferry_request *request, ferry_job *job);
void ferry_schedule_put_back(ferry_request *request, ferry_link *finished);

/* Account for a job that has ended. A failed one's details are this thread's latest error. */
void ferry_schedule_return(ferry_job *job, ferry_link *finished);

/* Unlock the engine, waking a worker if there are jobs to take. */
void ferry_schedule_unlock(ferry_engine *engine);

/* Make every worker look again at the jobs that it has set aside. */
void ferry_schedule_alert_workers(ferry_engine *engine);

#endif
