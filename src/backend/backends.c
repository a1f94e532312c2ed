#include "backend/backends.h"

const ferry_backend *const ferry_backends[] = {&ferry_uring_backend, &ferry_aio_backend,
                                               &ferry_threads_backend, NULL};
