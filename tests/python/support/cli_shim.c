/* Preloaded into the tensorferry program to make its system calls go wrong as $SHIM says. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { DAMAGED_BYTE = 5000, SLOW_SECONDS = 1000 };

static atomic_int writes;
static atomic_long skipped_seconds;

static bool told_to(const char *behaviour)
{
    const char *chosen = getenv("SHIM");
    return chosen && strcmp(chosen, behaviour) == 0;
}

static bool holds_damaged_byte(size_t size, off_t offset)
{
    return offset <= DAMAGED_BYTE && DAMAGED_BYTE < offset + (off_t)size;
}

ssize_t pread(int fd, void *data, size_t size, off_t offset)
{
    /* The program checks files through the descriptor that made them, which is read-write. */
    bool by_engine = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY;
    if (by_engine && told_to("drop_read"))
        return (ssize_t)size;
    if (!by_engine && told_to("slow_validation"))
        skipped_seconds += SLOW_SECONDS;

    ssize_t count = syscall(SYS_pread64, fd, data, size, offset);
    if (by_engine && told_to("damage_read") && holds_damaged_byte(size, offset))
        ((unsigned char *)data)[DAMAGED_BYTE - offset] ^= 1;
    return count;
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
    if (told_to("fail_write")) {
        errno = EIO;
        return -1;
    }
    if (told_to("drop_second_write") && writes++ == 1)
        return (ssize_t)size;
    if (told_to("record_writes")) {
        int record = open("record", O_WRONLY | O_CREAT | O_APPEND, 0600);
        syscall(SYS_write, record, data, size);
        close(record);
    }

    ssize_t count = syscall(SYS_pwrite64, fd, data, size, offset);
    if (told_to("damage_write") && holds_damaged_byte(size, offset)) {
        unsigned char wrong = ((const unsigned char *)data)[DAMAGED_BYTE - offset] ^ 1;
        syscall(SYS_pwrite64, fd, &wrong, 1, DAMAGED_BYTE);
    }
    return count;
}

int fsync(int fd)
{
    if (told_to("fail_sync")) {
        errno = EIO;
        return -1;
    }
    if (told_to("slow_sync"))
        skipped_seconds += SLOW_SECONDS;
    return (int)syscall(SYS_fsync, fd);
}

int open(const char *path, int flags, ...)
{
    bool unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    if (unnamed && told_to("lack_tmpfile")) {
        errno = EOPNOTSUPP;
        return -1;
    }
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = unnamed || (flags & O_CREAT) ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* A slow call moves the clock rather than sleeping, so no test depends on real time. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_MONOTONIC)
        now->tv_sec += skipped_seconds;
    return result;
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset) __attribute__((alias("pread")));
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset)
    __attribute__((alias("pwrite")));
int fdatasync(int fd) __attribute__((alias("fsync")));
int open64(const char *path, int flags, ...) __attribute__((alias("open")));
