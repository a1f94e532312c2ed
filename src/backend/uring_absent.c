/* Stands in for uring.c in a build without liburing, so that asking for it says why not. */
#include "backend/backend.h"
#include "base/error.h"

static int refuse(unsigned depth, int wake_fd, ferry_queue **queue)
{
    (void)depth;
    (void)wake_fd;
    (void)queue;
    return ferry_system_error(-ENOSYS, NULL,
                              "io_uring is not in this build, which had no liburing 2.0 or later");
}

const ferry_backend ferry_uring_backend = {.name = "uring", .open = refuse};
