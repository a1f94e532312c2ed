#include "store/scratch.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/statvfs.h>

#include "base/error.h"
#include "os/descriptor.h"
#include "os/process.h"

/* Asking first spares a disk from being filled to the brim on the way to failing. */
static int require_room(const ferry_file_facts *file, uint64_t size)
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
    const ferry_file_facts facts = ferry_file_get_facts(file);
    int rc = require_room(&facts, size);
    if (rc < 0)
        return rc;
    /* Past the limit, this thread would get SIGXFSZ. */
    if (offset + size > ferry_file_size_limit())
        rc = -EFBIG;
    else if ((rc = ferry_file_allocate(file, offset, size)) < 0)
        (void)ferry_scratch_punch(file, offset, size);
    return rc < 0
               ? ferry_errno_error(rc, facts.path, "%" PRIu64 " more bytes are needed here", size)
               : 0;
}

bool ferry_scratch_punch(ferry_file *file, uint64_t offset, uint64_t size)
{
    return FERRY_SYSCALL(fallocate(ferry_file_get_facts(file).fd,
                                   FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                                   (off_t)size)) == 0;
}

uint64_t ferry_scratch_disk_bytes(const ferry_file *file)
{
    struct stat status;
    return fstat(ferry_file_get_facts(file).fd, &status) < 0
               ? 0
               : (uint64_t)status.st_blocks * S_BLKSIZE;
}
