/* What a directory can promise a save. */
#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sized.h"
#include "os/descriptor.h"
#include "os/mount.h"

static int probe(int directory, unsigned flags, ferry_directory_info *info)
{
    const int kind = ferry_mount_kind_of(directory);
    if (kind < 0)
        return kind;
    info->is_local = kind == FERRY_MOUNT_LOCAL;
    if (!(flags & FERRY_DIRECTORY_TRY))
        return 0;
    ferry_mount_abilities can;
    const int rc = ferry_mount_probe(directory, &can);
    info->renames = can.renames;
    info->replaces = can.replaces;
    info->renames_open = can.renames_open;
    info->writes_anywhere = can.writes_anywhere;
    const int sync_rc = FERRY_SYSCALL(fsync(directory));
    info->syncs_names = sync_rc == 0 || sync_rc == -EBADF; /* A drop box, which syncfs covers. */
    return rc;
}

int ferry_directory_get_info(const char *path, unsigned flags, ferry_directory_info *info)
{
    if (!path || (flags & ~(unsigned)FERRY_DIRECTORY_TRY))
        return ferry_argument_error(-EINVAL, path,
                                    path ? "the flags make no sense" : "path is NULL");
    int directory = FERRY_SYSCALL(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (directory == -EACCES)
        directory = FERRY_SYSCALL(open(path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (directory < 0)
        return ferry_errno_error(directory, path, "cannot open this directory");
    ferry_directory_info found = {.struct_size = sizeof found};
    const int rc = probe(directory, flags, &found);
    close(directory);
    return rc < 0 ? ferry_errno_error(rc, path, "cannot find out what this directory allows")
                  : ferry_sized_export(info, &found, sizeof found, "ferry_directory_info");
}
