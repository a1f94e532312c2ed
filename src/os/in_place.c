#include "os/in_place.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "os/descriptor.h"
#include "os/process.h"
#include "os/temporary.h"

#define COPIED_AT_ONCE FERRY_MIB
/* A byte that no file has, and that the engine never locks. */
#define SAVE_CLAIM ((uint64_t)INT64_MAX - 2)

/* O_TRUNC is the one way to empty a file that every mount has. */
static int open_emptied(const ferry_target *target, int flags)
{
    flags |= O_TRUNC | O_CLOEXEC | O_NOCTTY | O_NONBLOCK | (target->is_descriptor ? 0 : O_NOFOLLOW);
    int fd = FERRY_SYSCALL(openat(target->directory, target->name, flags, 0666));
    if (fd == -EWOULDBLOCK) /* A lease, which is worth waiting for. */
        fd = FERRY_SYSCALL(openat(target->directory, target->name, flags & ~O_NONBLOCK, 0666));
    return fd;
}

int ferry_in_place_open(ferry_target *target)
{
    if (target->is_link && !target->is_descriptor) {
        /* Others may share the file that it leads to. */
        const int rc = FERRY_SYSCALL(unlinkat(target->directory, target->name, 0));
        if (rc < 0)
            return ferry_errno_error(rc, target->path, "cannot replace this link");
        target->exists = target->is_link = target->has_old = false;
    }
    const int creation = target->exists ? 0 : O_CREAT;
    int fd = open_emptied(target, O_RDWR | creation);
    if (ferry_is_refusal(fd) || (fd == -ENOENT && !target->is_descriptor))
        fd = open_emptied(target, O_WRONLY | O_CREAT);
    if (fd < 0)
        return ferry_errno_error(fd, target->path, "cannot open for writing");
    (void)fcntl(fd, F_SETFL, 0);
    ferry_mark_as_save(fd);
    return fd;
}

int ferry_in_place_claim(const ferry_target *target)
{
    const int fd = FERRY_SYSCALL(
        openat(target->directory, target->name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (fd < 0)
        return fd;
    (void)fcntl(fd, F_SETFL, 0);
    ferry_mark_as_save(fd);
    struct stat now;
    if (ferry_fd_try_lock(fd, target->path, SAVE_CLAIM) != 0 && fstat(fd, &now) == 0 &&
        now.st_ino == target->old.st_ino && now.st_size == target->old.st_size)
        return fd;
    close(fd);
    return -EAGAIN;
}

void ferry_in_place_undo(const ferry_target *target)
{
    if (!target->exists) {
        (void)ferry_temporary_remove(target->directory, target->name, 0);
    } else if (target->old.st_size == 0) {
        const int fd = open_emptied(target, O_WRONLY);
        if (fd >= 0)
            close(fd);
    }
}

static int copy(int from, int to, char *buffer, const char *path)
{
    for (uint64_t offset = 0;;) {
        /* After a short write, the rest is read again. */
        int count = FERRY_SYSCALL(pread(from, buffer, COPIED_AT_ONCE, (off_t)offset));
        if (count == 0)
            return 0;
        if (count > 0 && offset >= ferry_file_size_limit()) /* This thread would get SIGXFSZ. */
            count = -EFBIG;
        if (count > 0)
            count = FERRY_SYSCALL(pwrite(to, buffer, (size_t)count, (off_t)offset));
        if (count <= 0)
            return ferry_errno_error_at(count, path, offset,
                                        "cannot copy its new contents into place");
        offset += (uint64_t)count;
    }
}

int ferry_in_place_copy(ferry_target *target, int source, bool durable)
{
    char *buffer = malloc(COPIED_AT_ONCE);
    if (!buffer)
        return ferry_no_memory();
    const int fd = ferry_in_place_open(target);
    int rc = fd < 0 ? fd : copy(source, fd, buffer, target->path);
    free(buffer);
    if (fd < 0)
        return fd;
    if (rc == 0 && durable)
        rc = ferry_fd_sync_if_offered(fd, target->path);
    if (rc == 0)
        rc = ferry_fd_close(fd, target->path);
    else
        close(fd);
    if (rc < 0)
        ferry_in_place_undo(target);
    return rc;
}
