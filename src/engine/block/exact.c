#include "engine/block/exact.h"

#include <errno.h>

bool ferry_exact_reroute(ferry_job *job)
{
    ferry_file *file = job->request->file;
    if (job->block.route != FERRY_EXACT || job->is_cached)
        return false;
    if (job->io.result == -EINVAL)
        file->refuses_exact = true;
    const int fd = file->refuses_exact ? ferry_file_cached_fd(file) : -1;
    if (fd < 0)
        return false;
    job->io.fd = fd;
    job->is_cached = true;
    return true;
}
