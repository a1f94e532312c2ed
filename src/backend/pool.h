/* The threads backend's queue, for ios that take some other blocking call than pread or pwrite. */
#ifndef FERRY_BACKEND_POOL_H
#define FERRY_BACKEND_POOL_H

#include "backend/backend.h"

/* Use the queue through ferry_threads_backend. Its threads have this name. */
int ferry_pool_open(const char *name, void (*run)(ferry_io *io), int wake_fd, ferry_queue **queue);

#endif
