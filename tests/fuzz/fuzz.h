/* What libFuzzer calls, and what the targets share. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/utf8.h"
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

/* Its message must be fit for a terminal. */
static inline bool is_format_error(int rc)
{
    const ferry_error *error = ferry_last_error();
    for (const char *next = error->reason; *next;) {
        uint32_t code;
        const size_t length = ferry_utf8_decode(next, &code);
        if (!length || ferry_is_control(code))
            return false;
        next += length;
    }
    return rc == -EBADMSG && *error->reason &&
           (error->kind == FERRY_ERROR_FORMAT || error->kind == FERRY_ERROR_CHECKSUM);
}

/* Valid UTF-8, with a NUL after it. */
static inline bool is_text(ferry_text text)
{
    uint32_t code;
    size_t at = 0;
    for (size_t length = 1; length && at < text.size; at += length)
        length = ferry_utf8_decode(text.data + at, &code);
    return at == text.size && !text.data[at];
}

/* With no room to spare, so that a sanitizer sees any step past the NUL. Release with free(). */
static inline char *terminated_copy(const uint8_t *data, size_t size)
{
    char *text = calloc(size + 1, 1);
    require(text);
    return memcpy(text, data, size);
}

#endif
