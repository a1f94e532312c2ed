/* The disk space of a store's unnamed files: the store decides which parts of them have any. */
#ifndef FERRY_STORE_SCRATCH_H
#define FERRY_STORE_SCRATCH_H

#include "engine/api/file.h"

/* Give disk space to a range that lies in a hole, or starts at the end. All or nothing. */
int ferry_scratch_allocate(ferry_file *file, uint64_t offset, uint64_t size);

/* Make a hole of a range that no request is using. False if the file system can't. */
bool ferry_scratch_punch(ferry_file *file, uint64_t offset, uint64_t size);

uint64_t ferry_scratch_disk_bytes(const ferry_file *file);

#endif
