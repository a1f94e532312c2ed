/* Preloaded by the tests: makes the device under the "threads" backend stall, fail or lie. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Set by the test. */
atomic_long device_stalled;        /* Transfers wait while this is set. */
atomic_long device_delay_us;       /* Each transfer takes this much longer. */
atomic_long device_errno;          /* Transfers fail with this... */
atomic_long device_bad_offset;     /* ...if they cover this byte. */
atomic_long device_most_bytes;     /* Longer transfers come up short. */
atomic_long device_loses_writes;   /* Writes succeed without happening. */
atomic_long device_garbles_a_read; /* The next read has a wrong bit. */
atomic_long device_fsync_errno;
atomic_long device_close_errno; /* For files that have no name yet. */

/* Read by the test. */
atomic_long device_held_transfers;
atomic_long device_fsyncs;

static ssize_t transfer(long call, int fd, const void *data, size_t size, off_t offset)
{
    if (device_stalled) {
        device_held_transfers++;
        while (device_stalled)
            usleep(1000);
        device_held_transfers--;
    }
    if (device_delay_us)
        usleep((useconds_t)device_delay_us);
    long most_bytes = device_most_bytes;
    if (most_bytes && size > (size_t)most_bytes)
        size = (size_t)most_bytes;
    if (device_errno && offset <= device_bad_offset && device_bad_offset < offset + (off_t)size) {
        errno = (int)device_errno;
        return -1;
    }
    if (call == SYS_pwrite64 && device_loses_writes)
        return (ssize_t)size;
    return syscall(call, fd, data, size, offset);
}

ssize_t pread(int fd, void *data, size_t size, off_t offset)
{
    ssize_t moved = transfer(SYS_pread64, fd, data, size, offset);
    if (moved > 0 && atomic_exchange(&device_garbles_a_read, 0))
        *(unsigned char *)data ^= 1;
    return moved;
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset)
{
    return pread(fd, data, size, offset);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
    return transfer(SYS_pwrite64, fd, data, size, offset);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset)
{
    return pwrite(fd, data, size, offset);
}

int fsync(int fd)
{
    device_fsyncs++;
    if (!device_fsync_errno)
        return (int)syscall(SYS_fsync, fd);
    errno = (int)device_fsync_errno;
    return -1;
}

int close(int fd)
{
    struct stat status;
    const bool fails = device_close_errno && fstat(fd, &status) == 0 && status.st_nlink == 0;
    const int rc = (int)syscall(SYS_close, fd);
    if (!fails)
        return rc;
    errno = (int)device_close_errno;
    return -1;
}
