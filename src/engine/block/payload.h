/* All that a processor does with a block's bytes, in staging or in the caller's memory. */
#ifndef FERRY_ENGINE_BLOCK_PAYLOAD_H
#define FERRY_ENGINE_BLOCK_PAYLOAD_H

#include "engine/core/job.h"

/* Before a write. Copies from a GPU are only started; finish once they have landed. */
int ferry_payload_load(ferry_job *job);
int ferry_payload_finish_loading(ferry_job *job);

/* Before a zero-copy block is done over: take back what loading it added to a checksum. */
void ferry_payload_unload(ferry_job *job);

/* After a read. Copies to a GPU are only started. */
int ferry_payload_deliver(ferry_job *job);

/* Check the caller's memory against what staging holds. */
int ferry_payload_compare(ferry_job *job);

#endif
