#include "support/failing_calls.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "support/support.h"
#include "support/wrap.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_armed, is_tracing, is_plain_file_system, skips_syncs;
static _Atomic long blocks, mapped_bytes, threads;
static const char *victim, *latest_victim;
static unsigned to_skip;
static int victim_error;
static char trace[256];
static const char *_Atomic preceded;
static void (*_Atomic prelude)(void);

void fail_call(const char *name, unsigned skipped, int error)
{
    pthread_mutex_lock(&lock);
    victim = name;
    to_skip = skipped;
    victim_error = error;
    is_armed = true;
    pthread_mutex_unlock(&lock);
}

void precede_call(const char *name, void (*run)(void))
{
    prelude = run;
    preceded = name;
}

static void run_prelude(const char *name)
{
    const char *awaited = preceded;
    if (awaited && strcmp(awaited, name) == 0 && atomic_exchange(&preceded, NULL))
        prelude();
}

bool stop_failing(void)
{
    return !atomic_exchange(&is_armed, false);
}

const char *failed_call(void)
{
    pthread_mutex_lock(&lock);
    const char *name = latest_victim;
    pthread_mutex_unlock(&lock);
    return name;
}

holdings held_now(void)
{
    return (holdings){blocks, mapped_bytes, threads, count_entries("/proc/self/fd")};
}

void skip_syncs(bool skips)
{
    skips_syncs = skips;
}

void use_plain_file_system(bool is_plain)
{
    is_plain_file_system = is_plain;
}

void start_trace(void)
{
    trace[0] = '\0';
    is_tracing = true;
}

const char *stop_trace(void)
{
    is_tracing = false;
    return trace;
}

static void note(const char *event)
{
    size_t used = is_tracing ? strlen(trace) : sizeof trace;
    if (used < sizeof trace)
        (void)snprintf(trace + used, sizeof trace - used, "%s%s", used ? " " : "", event);
}

static bool fails(const char *name)
{
    run_prelude(name);
    if (!is_armed)
        return false;
    pthread_mutex_lock(&lock);
    bool is_hit = is_armed && (!victim || strcmp(victim, name) == 0) && to_skip-- == 0;
    if (is_hit) {
        is_armed = false;
        latest_victim = name;
        errno = victim_error;
    }
    pthread_mutex_unlock(&lock);
    return is_hit;
}

static bool is_unsupported(void)
{
    if (is_plain_file_system)
        errno = EOPNOTSUPP;
    return is_plain_file_system;
}

/* ---- Memory and threads, which are also counted ---- */

static void *counted(void *block)
{
    blocks += block != NULL;
    return block;
}

WRAP(void *, malloc, size_t size)
{
    return fails("malloc") ? NULL : counted(__real_malloc(size));
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return fails("calloc") ? NULL : counted(__real_calloc(count, size));
}

WRAP(void *, reallocarray, void *old, size_t count, size_t size)
{
    if (fails("reallocarray"))
        return NULL;
    blocks += !old;
    return __real_reallocarray(old, count, size);
}

WRAP(int, posix_memalign, void **block, size_t alignment, size_t size)
{
    const int error =
        fails("posix_memalign") ? ENOMEM : __real_posix_memalign(block, alignment, size);
    blocks += !error;
    return error;
}

WRAP(void, free, void *block)
{
    blocks -= block != NULL;
    __real_free(block);
}

static long whole_pages(size_t size)
{
    return (long)ferry_align_up(size, (uint64_t)getpagesize());
}

WRAP(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    void *mapping =
        fails("mmap") ? MAP_FAILED : __real_mmap(address, size, protection, flags, fd, offset);
    mapped_bytes += mapping == MAP_FAILED ? 0 : whole_pages(size);
    return mapping;
}

WRAP(int, munmap, void *address, size_t size)
{
    mapped_bytes -= whole_pages(size);
    return __real_munmap(address, size);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    const int error =
        fails("pthread_create") ? errno : __real_pthread_create(thread, attributes, run, argument);
    threads += !error;
    return error;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    threads--;
    return __real_pthread_join(thread, result);
}

/* ---- System calls ---- */

#define UNPACK(...) __VA_ARGS__
#define MAY_FAIL_WITH(failure, type, name, parameters, arguments)                                  \
    WRAP(type, name, UNPACK parameters)                                                            \
    {                                                                                              \
        return fails(#name) ? (failure) : __real_##name(UNPACK arguments);                         \
    }
#define MAY_FAIL(...) MAY_FAIL_WITH(-1, __VA_ARGS__)

/* clang-format off */
MAY_FAIL(int, access, (const char *path, int mode), (path, mode))
MAY_FAIL(int, dl_iterate_phdr, (void *visit, void *context), (visit, context))
MAY_FAIL(int, dlclose, (void *library), (library))
MAY_FAIL(int, eventfd, (unsigned count, int flags), (count, flags))
MAY_FAIL(int, faccessat, (int fd, const char *path, int mode, int flags), (fd, path, mode, flags))
MAY_FAIL(int, fchmod, (int fd, mode_t mode), (fd, mode))
MAY_FAIL(int, fchown, (int fd, uid_t user, gid_t group), (fd, user, group))
MAY_FAIL(int, flock, (int fd, int operation), (fd, operation))
MAY_FAIL(int, fremovexattr, (int fd, const char *name), (fd, name))
MAY_FAIL(int, fsetxattr, (int fd, const char *name, const void *value, size_t size, int flags), (fd, name, value, size, flags))
MAY_FAIL(int, fstat, (int fd, struct stat *found), (fd, found))
MAY_FAIL(int, fstatat, (int fd, const char *path, struct stat *found, int flags), (fd, path, found, flags))
MAY_FAIL(int, fstatfs, (int fd, struct statfs *found), (fd, found))
MAY_FAIL(int, fstatvfs, (int fd, struct statvfs *found), (fd, found))
MAY_FAIL(int, ftruncate, (int fd, off_t size), (fd, size))
MAY_FAIL(long, iconv_open, (const char *to, const char *from), (to, from))
MAY_FAIL(int, getrlimit, (int resource, struct rlimit *found), (resource, found))
MAY_FAIL(int, getrusage, (int who, void *found), (who, found))
MAY_FAIL(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size), (path, name, value, size))
MAY_FAIL(int, kill, (pid_t pid, int number), (pid, number))
MAY_FAIL(int, linkat, (int from_fd, const char *from, int to_fd, const char *to, int flags), (from_fd, from, to_fd, to, flags))
MAY_FAIL(int, madvise, (void *address, size_t size, int advice), (address, size, advice))
MAY_FAIL(int, mincore, (void *address, size_t size, unsigned char *flags), (address, size, flags))
MAY_FAIL(int, mkdir, (const char *path, mode_t mode), (path, mode))
MAY_FAIL(int, mkdirat, (int fd, const char *path, mode_t mode), (fd, path, mode))
MAY_FAIL(int, ppoll, (struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask), (fds, count, timeout, mask))
MAY_FAIL(ssize_t, pread, (int fd, void *into, size_t size, off_t offset), (fd, into, size, offset))
MAY_FAIL(ssize_t, preadv2, (int fd, const struct iovec *into, int count, off_t offset, int flags), (fd, into, count, offset, flags))
MAY_FAIL(ssize_t, pwrite, (int fd, const void *source, size_t size, off_t offset), (fd, source, size, offset))
MAY_FAIL(ssize_t, read, (int fd, void *into, size_t size), (fd, into, size))
MAY_FAIL(ssize_t, readlink, (const char *path, char *into, size_t size), (path, into, size))
MAY_FAIL(ssize_t, readlinkat, (int fd, const char *path, char *into, size_t size), (fd, path, into, size))
MAY_FAIL(int, sched_getaffinity, (pid_t pid, size_t size, cpu_set_t *found), (pid, size, found))
MAY_FAIL(int, stat, (const char *path, struct stat *found), (path, found))
MAY_FAIL(int, syncfs, (int fd), (fd))
MAY_FAIL(int, unlinkat, (int fd, const char *path, int flags), (fd, path, flags))
MAY_FAIL_WITH(NULL, char *, getcwd, (char *into, size_t size), (into, size))
MAY_FAIL_WITH(errno, int, posix_fadvise, (int fd, off_t offset, off_t size, int advice), (fd, offset, size, advice))

#if __has_include(<liburing.h>) && !defined(BUILT_WITHOUT_URING)
MAY_FAIL_WITH(-errno, int, io_uring_queue_init, (unsigned depth, void *ring, unsigned flags), (depth, ring, flags))
MAY_FAIL_WITH(-errno, int, io_uring_ring_dontfork, (void *ring), (ring))
MAY_FAIL_WITH(-errno, int, io_uring_submit, (void *ring), (ring))
MAY_FAIL_WITH(-errno, int, io_uring_submit_and_wait, (void *ring, unsigned count), (ring, count))
MAY_FAIL_WITH(-errno, int, io_uring_wait_cqe_timeout, (void *ring, void *completion, void *timeout), (ring, completion, timeout))
#endif
/* clang-format on */

WRAP(long, syscall, long number, ...)
{
    TAKE_WORDS(words, 6, number);
    if (number != SYS_futex && number != SYS_io_destroy && fails("syscall"))
        return -1;
    return __real_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

WRAP(int, fcntl, int fd, int command, ...)
{
    TAKE_WORDS(words, 1, command);
    return fails("fcntl") ? -1 : __real_fcntl(fd, command, words[0]);
}

WRAP(int, eventfd_write, int fd, uint64_t value)
{
    run_prelude("eventfd_write");
    const int rc = __real_eventfd_write(fd, value);
    if (rc < 0 && errno == EBADF) /* With worse luck, another file would have had its number. */
        abort();
    return rc;
}

WRAP(DIR *, opendir, const char *path)
{
    return fails("opendir") ? NULL : __real_opendir(path);
}

WRAP(DIR *, fdopendir, int fd)
{
    return fails("fdopendir") ? NULL : __real_fdopendir(fd);
}

WRAP(int, close, int fd)
{
    int rc = __real_close(fd); /* It is closed even when it fails. */
    return fails("close") ? -1 : rc;
}

WRAP(int, fallocate, int fd, int mode, off_t offset, off_t length)
{
    return is_unsupported() || fails("fallocate") ? -1 : __real_fallocate(fd, mode, offset, length);
}

WRAP(int, fsync, int fd)
{
    struct stat status;
    note(__real_fstat(fd, &status) == 0 && S_ISDIR(status.st_mode) ? "fsync(directory)"
                                                                   : "fsync(file)");
    return fails("fsync") ? -1 : skips_syncs ? 0 : __real_fsync(fd);
}

WRAP(int, renameat, int from_directory, const char *from, int to_directory, const char *to)
{
    note("renameat");
    return fails("renameat") ? -1 : __real_renameat(from_directory, from, to_directory, to);
}

/* qemu-user says that it has fetched the alignments for direct I/O, and leaves them zero. */
WRAP(int, statx, int fd, const char *path, int flags, unsigned mask, struct statx *found)
{
    enum { ALIGNMENTS_AT = 0x98 };
    static const uint32_t usual[] = {512, 512};
    int rc = fails("statx") ? -1 : __real_statx(fd, path, flags, mask, found);
    if (rc == 0 && IS_EMULATED)
        memcpy((char *)found + ALIGNMENTS_AT, usual, sizeof usual);
    return rc;
}

WRAP(int, openat, int directory, const char *path, int flags, ...)
{
    TAKE_WORDS(words, 1, flags);
    if (((flags & O_TMPFILE) == O_TMPFILE && is_unsupported()) || fails("openat"))
        return -1;
    return __real_openat(directory, path, flags, (mode_t)words[0]);
}

WRAP(int, open, const char *path, int flags, ...)
{
    TAKE_WORDS(words, 1, flags);
    return fails("open") ? -1 : __real_open(path, flags, (mode_t)words[0]);
}
