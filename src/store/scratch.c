#include "store/scratch.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/descriptor.h"
#include "os/process.h"

int ferry_scratch_open(ferry_engine *engine, const char *directory, ferry_file **out)
{
    /* A replacement that is never published. Nothing is ever made under this name. */
    char path[PATH_MAX];
    int rc = *directory ? 0 : -ENOENT;
    if (snprintf(path, sizeof path, "%s/.tensorferry-swap", directory) >= (int)sizeof path)
        rc = -ENAMETOOLONG;
    *out = NULL;
    if (rc == 0)
        rc = ferry_file_open_unchecked(
            engine, path, FERRY_OPEN_REPLACE | FERRY_OPEN_NOT_DURABLE | FERRY_OPEN_SCRATCH, out);
    if (rc == -EINVAL)
        return ferry_system_error(rc, directory, "%s", ferry_last_error()->reason);
    if (rc == 0 && (rc = ferry_replacement_remove_name(&(*out)->replacement)) < 0) {
        ferry_file_free(*out);
        *out = NULL;
    }
    if (rc < 0)
        return ferry_errno_error(rc, directory, "cannot make a swap file in this directory");

    ferry_file *file = *out;
    pthread_mutex_lock(&file->engine->lock); /* Keeps a fork from seeing this half done. */
    ferry_replacement unneeded = file->replacement;
    file->replacement.holder = file->replacement.target.directory = -1;
    file->path[strlen(directory)] = '\0';
    pthread_mutex_unlock(&file->engine->lock);
    ferry_replacement_forget(&unneeded); /* A close may wait for a server. */
    return 0;
}

uint64_t ferry_scratch_unit(const ferry_file *file)
{
    return ferry_max(FERRY_UNIT, file->geometry.alignment);
}

/* Asking first spares a disk from being filled to the brim on the way to failing. */
static int require_room(const ferry_file *file, uint64_t size)
{
    struct statvfs system;
    if (fstatvfs(file->fd, &system) < 0 || !system.f_blocks)
        return 0;
    const uint64_t available = (uint64_t)system.f_bavail * system.f_frsize;
    if (size <= available)
        return 0;
    return ferry_system_error(
        -ENOSPC, file->path,
        "%" PRIu64 " more bytes are needed here, but only %" PRIu64 " are free", size, available);
}

int ferry_scratch_allocate(ferry_file *file, uint64_t offset, uint64_t size)
{
    const uint64_t end = offset + size;
    int rc = require_room(file, size);
    if (rc < 0)
        return rc;
    /* Past the limit, this thread would get SIGXFSZ. */
    if (end > ferry_file_size_limit()) {
        rc = -EFBIG;
    } else if (offset < file->allocated) {
        rc = ferry_fd_allocate(file->fd, offset, size);
        if (rc < 0)
            (void)ferry_scratch_punch(file, offset, size);
    } else {
        rc = ferry_fd_grow(file->fd, file->path, offset, offset, end);
        if (rc == 0)
            file->known_size = file->allocated = end;
    }
    return rc < 0
               ? ferry_errno_error(rc, file->path, "%" PRIu64 " more bytes are needed here", size)
               : 0;
}

bool ferry_scratch_punch(ferry_file *file, uint64_t offset, uint64_t size)
{
    return FERRY_SYSCALL(fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                   (off_t)offset, (off_t)size)) == 0;
}

uint64_t ferry_scratch_disk_bytes(const ferry_file *file)
{
    struct stat status;
    return fstat(file->fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * S_BLKSIZE;
}

bool ferry_scratch_is_in_memory(const ferry_file *file)
{
    struct statfs system;
    return fstatfs(file->fd, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}
