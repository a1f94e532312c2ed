/* The process's registered ranges of GPU memory. Thread-safe; call only once CUDA is loaded. */
#ifndef FERRY_MEMORY_REGISTRY_H
#define FERRY_MEMORY_REGISTRY_H

#include <stdint.h>

/* Returns 0 if cuFile can be given this range of this allocation, or records why not. */
int ferry_registry_check(const char *data, uint64_t size, uint64_t allocation_id);

/*
 * The base that cuFile knows a range by: its registration's start, or else data.
 * Nothing is registered or released until ferry_registry_let_go().
 */
const char *ferry_registry_hold(const char *data, uint64_t size);
void ferry_registry_let_go(void);

#endif
