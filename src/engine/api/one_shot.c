/* Open, transfer, wait and close in one call. */
#include "base/error.h"
#include "tensorferry.h"

static int transfer(ferry_engine *engine, const char *path, unsigned flags,
                    const ferry_segment *segment, const ferry_transfer_options *options)
{
    ferry_file *file;
    ferry_request *request = NULL;
    int rc = ferry_file_open(engine, path, flags, &file);
    if (rc == 0)
        rc = (flags & FERRY_OPEN_REPLACE ? ferry_write_many : ferry_read_many)(file, segment, 1,
                                                                               options, &request);
    if (rc == 0)
        rc = ferry_request_wait(request, FERRY_FOREVER);
    if (rc == 0)
        rc = ferry_file_close(file);
    ferry_request_free(request);
    ferry_file_abort(file);
    ferry_file_free(file);
    return rc;
}

int ferry_read_file(ferry_engine *engine, const char *path, void *into, size_t size,
                    uint64_t offset, const ferry_transfer_options *options)
{
    ferry_segment segment = {into, size, offset, NULL};
    return transfer(engine, path, FERRY_OPEN_READ, &segment, options);
}

int ferry_write_file(ferry_engine *engine, const char *path, const void *source, size_t size,
                     unsigned flags, const ferry_transfer_options *options)
{
    if (size && !source) /* Now, since opening may empty the old file. */
        return ferry_argument_error(-EINVAL, path, "there can't be %zu bytes at address NULL",
                                    size);
    ferry_segment segment = {(void *)source, size, 0, NULL};
    return transfer(engine, path, FERRY_OPEN_REPLACE | flags, &segment, options);
}
