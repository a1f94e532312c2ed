#include "os/permissions.h"

#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/error.h"
#include "os/descriptor.h"

static const char access_list[] = "system.posix_acl_access";

/* Whether a failure only says that the file system, or this user, has no such thing to keep. */
static bool is_not_offered(int rc)
{
    return rc == -EPERM || rc == -EACCES || rc == -EOPNOTSUPP || rc == -ENOSYS || rc == -EINVAL ||
           rc == -ENODATA;
}

static int copy_access_list(int fd, const char *path)
{
    ssize_t size = FERRY_SYSCALL(getxattr(path, access_list, NULL, 0));
    if (size < 0 && size != -ENOENT && !is_not_offered((int)size))
        return (int)size;
    if (size <= 0) { /* Not the directory's default either. */
        const int rc = FERRY_SYSCALL(fremovexattr(fd, access_list));
        return is_not_offered(rc) ? 0 : rc;
    }
    void *entries = malloc((size_t)size);
    if (!entries)
        return -ENOMEM;
    size = getxattr(path, access_list, entries, (size_t)size);
    int rc = size < 0 ? -errno : FERRY_SYSCALL(fsetxattr(fd, access_list, entries, size, 0));
    free(entries);
    return rc;
}

int ferry_copy_permissions(int fd, const char *path, const struct stat *old)
{
    /* Only root can keep another's ownership, and only a member the group. */
    int rc = FERRY_SYSCALL(fchown(fd, old->st_uid, old->st_gid));
    if (is_not_offered(rc))
        rc = FERRY_SYSCALL(fchown(fd, (uid_t)-1, old->st_gid));
    if (rc == 0 || rc == -EDQUOT || is_not_offered(rc))
        rc = copy_access_list(fd, path);
    if (rc == 0 || rc == -EOPNOTSUPP)
        rc = FERRY_SYSCALL(fchmod(fd, old->st_mode & ACCESSPERMS));
    /* Some file systems have no permissions to keep. */
    if (rc < 0 && !is_not_offered(rc))
        return ferry_errno_error(rc, path, "cannot keep its permissions");
    return 0;
}
