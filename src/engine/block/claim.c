#include "engine/block/claim.h"

#include "base/arithmetic.h"
#include "os/descriptor.h"

static void forget(ferry_file *file, ferry_claim *claim)
{
    pthread_mutex_lock(&file->engine->lock);
    ferry_list_remove(&claim->link);
    pthread_mutex_unlock(&file->engine->lock);
    claim->is_held = false;
}

int ferry_claim_try(ferry_file *file, ferry_claim *claim, uint64_t offset)
{
    /* The kernel's locks do not keep apart the threads that share a descriptor. */
    bool is_free = true;
    pthread_mutex_lock(&file->engine->lock);
    FERRY_LIST_EACH (link, &file->claims)
        is_free &= FERRY_OWNER(link, ferry_claim, link)->offset != offset;
    if (is_free) {
        *claim = (ferry_claim){.offset = offset, .is_held = true};
        ferry_list_push_back(&file->claims, &claim->link);
    }
    pthread_mutex_unlock(&file->engine->lock);
    if (!is_free || !file->has_locks)
        return is_free;

    int rc = ferry_fd_try_lock(file->fd, file->path, offset);
    if (rc <= 0)
        forget(file, claim);
    return rc;
}

int ferry_claim_release(ferry_file *file, ferry_claim *claim, int status)
{
    if (!claim->is_held)
        return status;
    int rc = file->has_locks ? ferry_fd_unlock(file->fd, file->path, claim->offset) : 0;
    forget(file, claim);
    return rc < 0 ? rc : status;
}

/*
 * Whether the file is sure to be at least end bytes long, without holding its size: another
 * writer's padding may show for a moment. Returns 1 if so, 0 if not, or an error.
 */
static int surely_reaches(ferry_file *file, uint64_t end)
{
    if (file->is_private)
        return end <= file->allocated;
    uint64_t size;
    int rc = ferry_fd_size(file->fd, file->path, &size);
    if (rc < 0)
        return rc;
    /* Padding fills a unit that holds at least one real byte. */
    const uint64_t unit = ferry_max(FERRY_UNIT, file->geometry.alignment);
    return end <= (size && size % unit == 0 ? size - unit + 1 : size);
}

int ferry_claim_size_if_short(ferry_job *job, uint64_t end)
{
    ferry_file *file = job->request->file;
    int rc = surely_reaches(file, end);
    if (rc != 0)
        return rc;
    rc = ferry_claim_try(file, &job->size, FERRY_SIZE_CLAIM);
    if (rc <= 0)
        return rc;
    rc = ferry_fd_size(file->fd, file->path, &job->true_size);
    if (rc < 0 || job->true_size >= end)
        rc = ferry_claim_release(file, &job->size, rc);
    return rc < 0 ? rc : 1;
}
