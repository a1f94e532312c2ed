/*
 * Preloaded into the tensorferry program to stand in for hardware.
 *
 * SYS_ROOT     a directory that takes the place of /sys.
 * BEST_BLOCK   a drive with its own clock, for the threads backend: 1 GB/s, or 1.5 GB/s in
 *              requests of this size, with noise and a stall now and then. It keeps no data.
 */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SMALLEST_BLOCK = 65536, NOISE_NS = 6000000, STALL_NS = 50000000, SYNCS_PER_STALL = 11 };

/* Shared with the workers. The first two words of a test's TALLY file, if there is one. */
static struct {
    _Atomic uint64_t written_bytes, now_ns, syncs;
} * drive;
static size_t best_block;

__attribute__((constructor)) static void power_on(void)
{
    const char *block = getenv("BEST_BLOCK");
    const char *tally = getenv("TALLY");
    if (!block)
        return;
    best_block = strtoull(block, NULL, 10);
    int fd = tally ? open(tally, O_RDWR) : -1;
    drive = mmap(NULL, sizeof *drive, PROT_READ | PROT_WRITE,
                 MAP_SHARED | (tally ? 0 : MAP_ANONYMOUS), fd, 0);
}

static bool simulates(size_t size)
{
    if (!drive || size < SMALLEST_BLOCK)
        return false;
    drive->now_ns += size == best_block ? size * 2 / 3 : size;
    return true;
}

ssize_t pread(int fd, void *data, size_t size, off_t offset)
{
    return simulates(size) ? (ssize_t)size : syscall(SYS_pread64, fd, data, size, offset);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
    if (!simulates(size))
        return syscall(SYS_pwrite64, fd, data, size, offset);
    drive->written_bytes += size;
    return (ssize_t)size;
}

int fsync(int fd)
{
    if (!drive)
        return (int)syscall(SYS_fsync, fd);
    uint64_t count = ++drive->syncs;
    uint64_t noise = count * 0x9E3779B97F4A7C15U;
    noise = (noise ^ noise >> 30) * 0xBF58476D1CE4E5B9U >> 32;
    drive->now_ns += noise % NOISE_NS + (count % SYNCS_PER_STALL ? 0 : STALL_NS);
    return 0;
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    if (!drive || clock != CLOCK_MONOTONIC)
        return (int)syscall(SYS_clock_gettime, clock, now);
    uint64_t ns = ++drive->now_ns;
    *now = (struct timespec){(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
    return 0;
}

int openat(int directory, const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    bool has_mode = (flags & O_TMPFILE) == O_TMPFILE || (flags & O_CREAT);
    mode_t mode = has_mode ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);

    const char *root = getenv("SYS_ROOT");
    char moved[PATH_MAX];
    if (root && strncmp(path, "/sys/", strlen("/sys/")) == 0) {
        snprintf(moved, sizeof moved, "%s%s", root, path + strlen("/sys"));
        path = moved;
    }
    return (int)syscall(SYS_openat, directory, path, flags, mode);
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset) __attribute__((alias("pread")));
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset)
    __attribute__((alias("pwrite")));
int fdatasync(int fd) __attribute__((alias("fsync")));
int openat64(int directory, const char *path, int flags, ...) __attribute__((alias("openat")));
