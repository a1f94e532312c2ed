/* Threads, and facts about the process and the kernel. */
#ifndef FERRY_OS_PROCESS_H
#define FERRY_OS_PROCESS_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/*
 * Start a thread with every signal blocked: signals stay with the program's own threads,
 * and the SIGXFSZ that comes with EFBIG kills nobody. Returns 0 or -errno.
 */
int ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* How many processors the threads that this one starts may run on. */
unsigned ferry_processor_count(void);

bool ferry_kernel_at_least(long major, long minor);

/* RLIMIT_FSIZE, or UINT64_MAX. */
uint64_t ferry_file_size_limit(void);

/* False if loading from this address, or storing to it, would crash. It changes nothing. */
bool ferry_address_is_usable(void *address, bool for_storing);

#endif
