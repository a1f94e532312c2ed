#include "os/descriptor.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

ferry_fd_name ferry_name_of_fd(int fd)
{
    ferry_fd_name name;
    (void)snprintf(name.text, sizeof name.text, "/proc/self/fd/%d", fd);
    return name;
}

int ferry_require_regular(const char *path, mode_t mode)
{
    if (S_ISREG(mode))
        return 0;
    if (S_ISDIR(mode))
        return ferry_errno_error(-EISDIR, path, "cannot open");
    const char *kind = S_ISFIFO(mode) ? "FIFO" : S_ISSOCK(mode) ? "socket" : "device";
    return ferry_system_error(-EINVAL, path, "this is a %s, not a regular file", kind);
}

int ferry_open_regular(const char *path, int flags, struct stat *status)
{
    flags |= O_CLOEXEC | O_NOCTTY;
    int fd = FERRY_SYSCALL(open(path, flags | O_NONBLOCK, 0666));
    if (fd == -EWOULDBLOCK) /* A regular file with a lease, which is worth waiting for. */
        fd = FERRY_SYSCALL(open(path, flags, 0666));
    if (fd < 0)
        return ferry_errno_error(fd, path, "cannot open");

    int rc = fstat(fd, status) < 0 || fcntl(fd, F_SETFL, 0) < 0
                 ? ferry_errno_error(-errno, path, "cannot open")
                 : ferry_require_regular(path, status->st_mode);
    if (rc < 0) {
        close(fd);
        return rc;
    }
    return fd;
}

int ferry_fd_size(int fd, const char *path, uint64_t *size)
{
    struct stat status;
    int rc = FERRY_SYSCALL(fstat(fd, &status));
    if (rc != 0)
        return ferry_errno_error(rc, path, "cannot get the size");
    *size = (uint64_t)status.st_size;
    return 0;
}

int ferry_fd_fresh_size(int fd, const char *path, uint64_t *size)
{
    /* Only to renew what the kernel has cached: some sandboxes deny statx. */
    struct statx unused;
    (void)FERRY_SYSCALL(statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE, &unused));
    return ferry_fd_size(fd, path, size);
}

int ferry_fd_resize(int fd, const char *path, uint64_t size)
{
    int rc = FERRY_SYSCALL(ftruncate(fd, (off_t)size));
    return rc < 0 ? ferry_errno_error_at(rc, path, size, "cannot set the size to %" PRIu64, size)
                  : 0;
}

static bool is_not_offered(int rc)
{
    return rc == -EINVAL || rc == -EOPNOTSUPP || rc == -ENOSYS;
}

/* By a sandbox or a server. It never means that the drive has failed. */
static bool is_forbidden(int rc)
{
    return rc == -EPERM || rc == -EACCES;
}

int ferry_fd_allocate(int fd, uint64_t offset, uint64_t size)
{
    int rc = FERRY_SYSCALL(fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size));
    /* There the writes take their own space. Some, like ext3, can still punch holes. */
    return is_not_offered(rc) || is_forbidden(rc) || rc == -ENODEV ? 0 : rc;
}

int ferry_fd_grow(int fd, const char *path, uint64_t old_size, uint64_t start, uint64_t new_size)
{
    /*
     * Two steps, because a plain fallocate that fails halfway leaves the file half grown,
     * and another writer could put bytes there before we cut it back.
     */
    int rc = ferry_fd_allocate(fd, start, new_size - start);
    if (rc == 0)
        rc = FERRY_SYSCALL(ftruncate(fd, (off_t)new_size));
    if (rc == 0)
        return 0;
    /* Gives back whatever was allocated; the first error is the one to report. */
    (void)FERRY_SYSCALL(ftruncate(fd, (off_t)old_size));
    return ferry_errno_error_at(
        rc, path, start, "cannot grow from %" PRIu64 " to %" PRIu64 " bytes", old_size, new_size);
}

int ferry_fd_sync(int fd, const char *path)
{
    int rc = FERRY_SYSCALL(fsync(fd));
    return rc < 0 ? ferry_errno_error(rc, path, "cannot sync") : 0;
}

int ferry_fd_sync_if_offered(int fd, const char *path)
{
    int rc = FERRY_SYSCALL(fsync(fd));
    return rc < 0 && !is_not_offered(rc) ? ferry_errno_error(rc, path, "cannot sync") : 0;
}

int ferry_fd_close(int fd, const char *path)
{
    /* Never retried: the descriptor is gone whatever the result. */
    return close(fd) < 0 ? ferry_errno_error(-errno, path, "cannot close") : 0;
}

int ferry_open_parent_at(int directory, const char *name)
{
    const char *slash = strrchr(name, '/');
    char parent[PATH_MAX] = ".";
    if (slash) {
        size_t length = (size_t)(slash - name) + 1;
        if (length >= sizeof parent)
            return -ENAMETOOLONG;
        memcpy(parent, name, length);
        parent[length] = '\0';
    }
    int fd = FERRY_SYSCALL(openat(directory, parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd == -EACCES) /* A drop box: it takes new files, but can't be listed. */
        fd = FERRY_SYSCALL(openat(directory, parent, O_PATH | O_DIRECTORY | O_CLOEXEC));
    return fd;
}

int ferry_open_parent(const char *name, const char *path)
{
    int fd = ferry_open_parent_at(AT_FDCWD, name);
    return fd < 0 ? ferry_errno_error(fd, path, "cannot open its directory") : fd;
}

int ferry_sync_directory(int directory, int member, const char *path)
{
    int rc = FERRY_SYSCALL(fsync(directory));
    if (rc == -EBADF || is_forbidden(rc)) /* The first, if it was opened with O_PATH. */
        rc = FERRY_SYSCALL(syncfs(member >= 0 ? member : directory));
    return rc < 0 && !is_not_offered(rc) ? ferry_errno_error(rc, path, "cannot sync its directory")
                                         : 0;
}

int ferry_sync_name(int fd, const char *path)
{
    char name[PATH_MAX] = "";
    ssize_t length = readlink(ferry_name_of_fd(fd).text, name, sizeof name - 1);
    int directory = ferry_open_parent(length > 0 ? name : path, path);
    if (directory == -ENOENT && length > 0) /* Deleted, with its directory: no name is left. */
        return 0;
    if (directory < 0)
        return directory;
    int rc = ferry_sync_directory(directory, fd, path);
    close(directory);
    return rc;
}

static struct flock on_byte(short type, uint64_t offset)
{
    return (struct flock){
        .l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = 1};
}

bool ferry_fd_has_locks(int fd)
{
    struct flock lock = on_byte(F_WRLCK, 0);
    return FERRY_SYSCALL(fcntl(fd, F_OFD_GETLK, &lock)) == 0;
}

int ferry_fd_try_lock(int fd, const char *path, uint64_t offset)
{
    struct flock lock = on_byte(F_WRLCK, offset);
    int rc = FERRY_SYSCALL(fcntl(fd, F_OFD_SETLK, &lock));
    if (rc == 0)
        return 1;
    if (rc == -EAGAIN || rc == -EACCES)
        rc = FERRY_SYSCALL(fcntl(fd, F_OFD_GETLK, &lock));
    if (rc < 0)
        return ferry_errno_error(rc, path, "cannot lock");
    /* Ours are brief. Anyone else's may be held until this very write has finished. */
    if (lock.l_type == F_UNLCK || (lock.l_type == F_WRLCK && lock.l_len == 1))
        return 0;
    return ferry_system_error(
        -EBUSY, path,
        "a program holds an fcntl or lockf lock on the file, which shuts out the "
        "locks that guard its size and its partly written blocks");
}

int ferry_fd_unlock(int fd, const char *path, uint64_t offset)
{
    struct flock lock = on_byte(F_UNLCK, offset);
    int rc = FERRY_SYSCALL(fcntl(fd, F_OFD_SETLK, &lock));
    return rc < 0 ? ferry_errno_error(rc, path, "cannot unlock") : 0;
}
