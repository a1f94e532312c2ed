#include "os/mount.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/descriptor.h"
#include "os/file_system.h"
#include "os/process.h"
#include "os/temporary.h"

int ferry_mount_kind_of(int directory)
{
    struct statfs system;
    int rc = FERRY_SYSCALL(fstatfs(directory, &system));
    if (rc != 0)
        return ferry_is_refusal(rc) ? FERRY_MOUNT_OTHER : rc;
    if (ferry_file_system_is_local(&system))
        return FERRY_MOUNT_LOCAL;
    switch ((uint32_t)system.f_type) {
    case NFS_SUPER_MAGIC:
    case FERRY_LUSTRE_MAGIC:
    case FERRY_GPFS_MAGIC:
    case FERRY_CEPH_MAGIC:
    case FERRY_BEEGFS_MAGIC:
        return FERRY_MOUNT_CLUSTER;
    default:
        return FERRY_MOUNT_OTHER;
    }
}

/*
 * Returns 0, -errno, or 1 where a mount renames but removes nothing. There each trial takes the
 * place of the one before, so that they don't pile up.
 */
static int remove_trial(int directory, const char *name, int flags)
{
    const int rc = ferry_temporary_remove(directory, name, flags);
    const char *kept = flags ? ".tensorferry-trial.d" : ".tensorferry-trial";
    return ferry_is_refusal(rc) && renameat(directory, name, directory, kept) == 0 ? 1 : rc;
}

/*
 * A bucket that can't rename may not let a file be removed either, so a trial file would stay.
 * An empty directory exists only in its mount, and can always go.
 */
static int try_renaming_a_directory(int directory)
{
    ferry_temporary name = ferry_temporary_name();
    const ferry_temporary other = ferry_temporary_name();
    if (FERRY_SYSCALL(mkdirat(directory, name.text, 0700)) < 0)
        return 0;
    const int rc = FERRY_SYSCALL(renameat(directory, name.text, directory, other.text));
    if (rc == 0)
        name = other;
    (void)remove_trial(directory, name.text, AT_REMOVEDIR);
    return rc;
}

static bool renames_nothing(int for_directory)
{
    return for_directory == -ENOSYS || for_directory == -EOPNOTSUPP || for_directory == -EPERM;
}

/* All that the engine does to a new file. Returns 0 or -errno. */
static int update(int fd)
{
    char byte = 0;
    int rc = ferry_fd_grow(fd, NULL, 0, 0, 2 * FERRY_UNIT);
    if (rc == 0)
        rc = FERRY_SYSCALL(pwrite(fd, &byte, 1, FERRY_UNIT));
    if (rc == 1)
        rc = FERRY_SYSCALL(pwrite(fd, &byte, 1, 0));
    if (rc == 1)
        rc = FERRY_SYSCALL(pread(fd, &byte, 1, FERRY_UNIT));
    if (rc == 1)
        return FERRY_SYSCALL(ftruncate(fd, 1));
    return rc < 0 ? rc : -EIO;
}

/* Returns what making or removing the file gave. outcome is that of updating it. */
static int try_writes(int directory, int *outcome)
{
    *outcome = -EFBIG;
    if (ferry_file_size_limit() < 2 * FERRY_UNIT) /* This thread would get SIGXFSZ. */
        return 0;
    ferry_temporary name;
    const int fd = ferry_temporary_create(directory, 0600, &name);
    if (fd < 0)
        return fd;
    *outcome = update(fd);
    if (close(fd) < 0 && *outcome == 0) /* A mount that caches writes may refuse them only now. */
        *outcome = -errno;
    return remove_trial(directory, name.text, 0);
}

static int try_renames(int directory, int for_directory, ferry_mount_abilities *can)
{
    ferry_temporary first, second, moved = ferry_temporary_name();
    int fd = ferry_temporary_create(directory, 0600, &first);
    if (fd < 0)
        return fd;
    int rc = FERRY_SYSCALL(renameat(directory, first.text, directory, moved.text));
    /* What a directory gets too has nothing to do with being open, and is not waited out. */
    const int while_open = rc == for_directory ? 0 : rc;
    can->renames_open = rc == 0;
    close(fd);
    if (ferry_is_refusal(rc))
        rc = ferry_rename_closed(directory, first.text, moved.text, while_open);
    can->renames = rc == 0;
    if (rc == 0) {
        first = moved;
        rc = fd = ferry_temporary_create(directory, 0600, &second);
    }
    if (rc >= 0) {
        close(fd);
        rc = ferry_rename_closed(directory, second.text, first.text, while_open);
        can->replaces = rc == 0;
        if (rc < 0)
            (void)ferry_temporary_remove(directory, second.text, 0);
    }
    const int removal = remove_trial(directory, first.text, 0);
    can->renames_open &= removal == 0;
    return rc < 0 && !ferry_is_refusal(rc) ? rc : removal;
}

int ferry_mount_probe(int directory, ferry_mount_abilities *can)
{
    *can = (ferry_mount_abilities){0};
    int rc = try_renaming_a_directory(directory);
    if (renames_nothing(rc))
        return 0;
    rc = try_renames(directory, rc, can);
    if (rc < 0 || !can->renames)
        return rc;
    int outcome;
    rc = try_writes(directory, &outcome);
    can->writes_anywhere = outcome == 0; /* Any failure there only costs speed. */
    return rc < 0 ? rc : 0;
}

bool ferry_mount_refuses_updates(int directory)
{
    if (renames_nothing(try_renaming_a_directory(directory)))
        return true;
    int outcome;
    const int rc = try_writes(directory, &outcome);
    return rc > 0 || rc == -EINVAL || ferry_is_refusal(outcome) || outcome == -EBADF;
}
