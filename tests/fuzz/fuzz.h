/* What libFuzzer calls, and what the targets share. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "os/descriptor.h"
#include "tensorferry.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define require(condition) ((condition) ? (void)0 : abort())

/* The name of a file that holds the input, until the next call. */
static inline ferry_fd_name file_holding(const uint8_t *data, size_t size)
{
    static int fd = -1;
    if (fd < 0)
        fd = memfd_create("input", 0);
    require(ftruncate(fd, 0) == 0 && pwrite(fd, data, size, 0) == (ssize_t)size);
    return ferry_name_of_fd(fd);
}

static inline bool is_usage_error(int rc)
{
    const ferry_error *error = ferry_last_error();
    return rc == -EINVAL && error->kind == FERRY_ERROR_ARGUMENT && *error->reason;
}

#endif
