#include "measure/capacity.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/complain.h"
#include "common/scratch.h"
#include "common/text.h"
#include "measure/free_memory.h"

typedef struct file_system {
    dev_t device;
    uint64_t free_bytes;
    bool in_memory;
} file_system;

static int probe(const char *directory, file_system *found)
{
    scratch_file file;
    int rc = scratch_create(directory, &file);
    if (rc < 0)
        return complain(STATUS_FAILED, "cannot make a file in '%s': %s", directory, strerror(-rc));

    int status = STATUS_OK;
    struct stat identity;
    struct statfs space;
    if (fstat(file.fd, &identity) < 0 || fstatfs(file.fd, &space) < 0) {
        status = complain(STATUS_FAILED, "cannot examine '%s': %s", directory, strerror(errno));
    } else {
        found->device = identity.st_dev;
        /* A file system without a size reports no blocks at all. */
        found->free_bytes = space.f_blocks ? space.f_bavail * (uint64_t)space.f_frsize : UINT64_MAX;
        found->in_memory = space.f_type == TMPFS_MAGIC || space.f_type == RAMFS_MAGIC;
    }
    scratch_close(&file);
    return status;
}

static int check_space(const workload *work, const file_system *systems, size_t directory)
{
    uint64_t needed = 0;
    for (size_t other = 0; other < work->directory_count; other++)
        if (systems[other].device == systems[directory].device)
            needed += work->processes * workload_share(work, other);

    uint64_t free_bytes = systems[directory].free_bytes;
    if (needed <= free_bytes)
        return STATUS_OK;
    return complain(STATUS_FAILED,
                    "not enough space in '%s': need %" PRIu64 " bytes (%s), and %s is free",
                    work->directories[directory], needed, text_of_size(needed).text,
                    text_of_size(free_bytes).text);
}

static int check_memory(const workload *work, const file_system *systems, uint64_t staging_bytes)
{
    uint64_t needed = 0;
    for (size_t directory = 0; directory < work->directory_count; directory++) {
        uint64_t data = workload_share(work, directory);
        uint64_t staging = data < staging_bytes ? data : staging_bytes;
        uint64_t file = systems[directory].in_memory ? data : 0;
        needed += work->processes * (data + staging + file);
    }

    uint64_t available = free_memory_bytes();
    if (needed <= available)
        return STATUS_OK;
    return complain(STATUS_FAILED,
                    "not enough memory: need %" PRIu64 " bytes (%s), and %s is available", needed,
                    text_of_size(needed).text, text_of_size(available).text);
}

int capacity_check(const workload *work, uint64_t staging_bytes)
{
    file_system *systems = calloc(work->directory_count, sizeof *systems);
    if (!systems)
        return complain(STATUS_FAILED, "%s", strerror(ENOMEM));

    int status = STATUS_OK;
    for (size_t i = 0; i < work->directory_count && status == STATUS_OK; i++)
        status = probe(work->directories[i], &systems[i]);
    for (size_t i = 0; i < work->directory_count && status == STATUS_OK; i++)
        status = check_space(work, systems, i);
    if (status == STATUS_OK)
        status = check_memory(work, systems, staging_bytes);
    free(systems);
    return status;
}
