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

/* How many processors this thread may run on. */
unsigned ferry_processor_count(void);

bool ferry_kernel_at_least(long major, long minor);

/* RLIMIT_FSIZE, or UINT64_MAX. */
uint64_t ferry_file_size_limit(void);

/* False if storing to this address would crash. The memory is left as it was. */
bool ferry_address_is_writable(void *address);

#endif
