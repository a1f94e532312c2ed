/*
 * Preloaded by the tests. It fails a chosen system call of the whole process, or records those
 * that change files. Reads and writes pass here only on the "threads" backend.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Set by the test. */
atomic_long calls_until_failure; /* 1 fails the next call with EIO, and 0 none. */
atomic_long calls_record_fd;     /* Where events go, if not 0. */

static bool fails(void)
{
    long left = calls_until_failure;
    while (left > 0 && !atomic_compare_exchange_weak(&calls_until_failure, &left, left - 1)) {
    }
    if (left == 1)
        errno = EIO;
    return left == 1;
}

/* An event is a line with its kind, two numbers and a size, and then that many bytes. */
static void record(const char *kind, long first, long second, const void *data, size_t size)
{
    char line[128];
    const int length = snprintf(line, sizeof line, "%s %ld %ld %zu\n", kind, first, second, size);
    const struct iovec parts[] = {{line, (size_t)length}, {(void *)data, size}};
    if (calls_record_fd && writev((int)calls_record_fd, parts, 2) < 0)
        abort();
}

static long inode_at(int directory, const char *path)
{
    struct stat status;
    const int before = errno;
    const long rc =
        calls_record_fd ? syscall(SYS_newfstatat, directory, path, &status, AT_EMPTY_PATH) : -1;
    errno = before;
    return rc == 0 ? (long)status.st_ino : 0;
}

/* The path now leads to this inode or, with 0, nowhere. */
static void record_name(int directory, const char *path, long inode)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s.", (int)(name - path), path);
    record("name", inode_at(directory, parent), inode, name, strlen(name));
}

#define UNPACK(...) __VA_ARGS__
#define INTERPOSE(type, name, parameters, arguments, on_success)                                   \
    type name(UNPACK parameters)                                                                   \
    {                                                                                              \
        type (*real)(UNPACK parameters) = dlsym(RTLD_NEXT, #name);                                 \
        const type result = fails() ? -1 : real(UNPACK arguments);                                 \
        if (result >= 0) {                                                                         \
            on_success;                                                                            \
        }                                                                                          \
        return result;                                                                             \
    }

/* clang-format off */
INTERPOSE(ssize_t, pwrite, (int fd, const void *data, size_t size, off_t at), (fd, data, size, at),
          record("write", inode_at(fd, ""), at, data, (size_t)result))
INTERPOSE(int, ftruncate, (int fd, off_t size), (fd, size),
          record("resize", inode_at(fd, ""), size, "", 0))
INTERPOSE(int, fsync, (int fd), (fd), record("sync", inode_at(fd, ""), 0, "", 0))
INTERPOSE(int, linkat, (int from_fd, const char *from, int fd, const char *to, int flags),
          (from_fd, from, fd, to, flags), record_name(fd, to, inode_at(fd, to)))
INTERPOSE(int, renameat, (int from_fd, const char *from, int fd, const char *to),
          (from_fd, from, fd, to),
          record_name(fd, to, inode_at(fd, to)); record_name(from_fd, from, 0))
INTERPOSE(int, unlinkat, (int fd, const char *path, int flags), (fd, path, flags),
          record_name(fd, path, 0))
INTERPOSE(int, unlink, (const char *path), (path), record_name(AT_FDCWD, path, 0))
INTERPOSE(int, mkdir, (const char *path, mode_t mode), (path, mode),
          record("folder", inode_at(AT_FDCWD, path), 0, "", 0);
          record_name(AT_FDCWD, path, inode_at(AT_FDCWD, path)))
INTERPOSE(ssize_t, pread, (int fd, void *data, size_t size, off_t at), (fd, data, size, at), )
INTERPOSE(int, fallocate, (int fd, int mode, off_t at, off_t size), (fd, mode, at, size), )
INTERPOSE(int, flock, (int fd, int operation), (fd, operation), )
INTERPOSE(int, fstat, (int fd, struct stat *status), (fd, status), )
INTERPOSE(int, fstat64, (int fd, struct stat64 *status), (fd, status), )
INTERPOSE(int, stat64, (const char *path, struct stat64 *status), (path, status), )
INTERPOSE(int, lstat64, (const char *path, struct stat64 *status), (path, status), )
/* clang-format on */

static int open_at(int directory, const char *path, int flags, va_list arguments)
{
    const bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    const bool is_new = is_unnamed || ((flags & O_CREAT) && !inode_at(directory, path));
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): wrong when several files are checked */
    const mode_t mode = is_unnamed || (flags & O_CREAT) ? va_arg(arguments, mode_t) : 0;
    const int fd = fails() ? -1 : (int)syscall(SYS_openat, directory, path, flags, mode);
    if (fd >= 0 && is_new)
        record("file", inode_at(fd, ""), 0, "", 0);
    if (fd >= 0 && is_new && !is_unnamed)
        record_name(directory, path, inode_at(fd, ""));
    return fd;
}

#define INTERPOSE_OPEN(name, directory, ...)                                                       \
    int name(__VA_ARGS__, int flags, ...)                                                          \
    {                                                                                              \
        va_list arguments;                                                                         \
        va_start(arguments, flags);                                                                \
        const int fd = open_at(directory, path, flags, arguments);                                 \
        va_end(arguments);                                                                         \
        return fd;                                                                                 \
    }
INTERPOSE_OPEN(open, AT_FDCWD, const char *path)
INTERPOSE_OPEN(open64, AT_FDCWD, const char *path)
INTERPOSE_OPEN(openat, directory, int directory, const char *path)
