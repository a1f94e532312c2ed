/* A private file with no name, whose owner decides which parts of it have disk space. */
#ifndef FERRY_STORE_SCRATCH_H
#define FERRY_STORE_SCRATCH_H

#include "engine/core/file.h"

/* Its errors name the directory. End it with ferry_file_abort() or ferry_file_free(). */
int ferry_scratch_open(ferry_engine *engine, const char *directory, ferry_file **file);

/* The unit in which it is written without reading, and in which it has disk space. */
uint64_t ferry_scratch_unit(const ferry_file *file);

/* Give disk space to a range that lies in a hole, or starts at the end. All or nothing. */
int ferry_scratch_allocate(ferry_file *file, uint64_t offset, uint64_t size);

/* Make a hole of a range that no request is using. False if the file system can't. */
bool ferry_scratch_punch(ferry_file *file, uint64_t offset, uint64_t size);

uint64_t ferry_scratch_disk_bytes(const ferry_file *file);
bool ferry_scratch_is_in_memory(const ferry_file *file);

#endif
