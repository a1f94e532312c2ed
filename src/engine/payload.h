/* All that a processor does with a block's bytes, in staging or in the caller's memory. */
#ifndef FERRY_ENGINE_PAYLOAD_H
#define FERRY_ENGINE_PAYLOAD_H

#include "engine/job.h"

/* Before a write. */
void ferry_payload_load(ferry_job *job);

/* After a read. */
int ferry_payload_deliver(ferry_job *job);

/* Check the caller's memory against what staging holds. */
int ferry_payload_compare(const ferry_job *job);

#endif
