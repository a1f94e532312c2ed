#include "engine/block/edge.h"

#include "base/arithmetic.h"
#include "engine/block/claim.h"
#include "os/descriptor.h"

static uint64_t unit_end(const ferry_job *job)
{
    return job->block.offset + job->block.length;
}

int ferry_edge_claim(ferry_job *job)
{
    ferry_file *file = job->request->file;
    int rc = ferry_claim_try(file, &job->edge, job->block.offset);
    if (rc > 0)
        rc = ferry_claim_size_if_short(job, unit_end(job));
    return rc > 0 ? rc : ferry_claim_release(file, &job->edge, rc);
}

int ferry_edge_claim_cached(ferry_job *job)
{
    ferry_file *file = job->request->file;
    if (!file->has_locks || file->engine->options.direct != FERRY_OFF)
        return 1;
    const uint64_t first = ferry_align_down(job->block.begin, FERRY_UNIT);
    const uint64_t last = ferry_align_down(job->block.end, FERRY_UNIT);
    int rc = first == job->block.begin ? 1 : ferry_claim_try(file, &job->edge, first);
    if (rc > 0 && last != job->block.end && !(job->edge.is_held && last == first))
        rc = ferry_claim_try(file, &job->far_edge, last);
    return rc > 0 ? rc : ferry_claim_release(file, &job->edge, rc);
}

uint64_t ferry_edge_old_end(const ferry_job *job)
{
    return job->size.is_held ? ferry_max(job->true_size, job->block.offset) : unit_end(job);
}

int ferry_edge_release(ferry_job *job, int status)
{
    ferry_file *file = job->request->file;
    if (job->size.is_held && job->io.is_write) {
        /* The size is below the block's end only if someone has cut the file meanwhile. */
        int rc = ferry_fd_resize(file->fd, file->path, ferry_max(job->true_size, job->block.end));
        status = rc < 0 ? rc : status;
    }
    status = ferry_claim_release(file, &job->size, status);
    status = ferry_claim_release(file, &job->far_edge, status);
    return ferry_claim_release(file, &job->edge, status);
}
