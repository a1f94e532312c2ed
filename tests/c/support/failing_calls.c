#include "support/failing_calls.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "support/support.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_armed, is_tracing, is_plain_file_system;
static const char *victim;
static unsigned to_skip;
static int victim_error;
static char trace[256];

void fail_call(const char *name, unsigned skipped, int error)
{
    pthread_mutex_lock(&lock);
    victim = name;
    to_skip = skipped;
    victim_error = error;
    is_armed = true;
    pthread_mutex_unlock(&lock);
}

bool stop_failing(void)
{
    return !atomic_exchange(&is_armed, false);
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
    if (!is_armed)
        return false;
    pthread_mutex_lock(&lock);
    bool is_hit = is_armed && (!victim || strcmp(victim, name) == 0) && to_skip-- == 0;
    if (is_hit) {
        is_armed = false;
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

/* The linker chooses these names. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t size)
{
    return fails("malloc") ? NULL : __real_malloc(size);
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return fails("calloc") ? NULL : __real_calloc(count, size);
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

WRAP(int, ftruncate, int fd, off_t size)
{
    return fails("ftruncate") ? -1 : __real_ftruncate(fd, size);
}

WRAP(int, fsync, int fd)
{
    struct stat status;
    note(fstat(fd, &status) == 0 && S_ISDIR(status.st_mode) ? "fsync(directory)" : "fsync(file)");
    return fails("fsync") ? -1 : __real_fsync(fd);
}

WRAP(int, linkat, int from_directory, const char *from, int to_directory, const char *to, int flags)
{
    return fails("linkat") ? -1 : __real_linkat(from_directory, from, to_directory, to, flags);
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
    int rc = __real_statx(fd, path, flags, mask, found);
    if (rc == 0 && IS_EMULATED)
        memcpy((char *)found + ALIGNMENTS_AT, usual, sizeof usual);
    return rc;
}

WRAP(int, openat, int directory, const char *path, int flags, ...)
{
    const bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    va_list arguments;
    va_start(arguments, flags);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): wrong when several files are checked */
    mode_t mode = is_unnamed || (flags & O_CREAT) ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if ((is_unnamed && is_unsupported()) || fails("openat"))
        return -1;
    return __real_openat(directory, path, flags, mode);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
