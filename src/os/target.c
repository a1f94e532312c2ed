#include "os/target.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/error.h"
#include "os/descriptor.h"

enum { MOST_LINKS = 40, IS_APPEND_ONLY = 0x20, IS_MOUNT_ROOT = 0x2000 };

static int set_name(ferry_target *target, const char *path)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (strlen(name) >= sizeof target->name)
        return -ENAMETOOLONG;
    (void)snprintf(target->name, sizeof target->name, "%s", *name ? name : ".");
    return 0;
}

/* Move on to where the link leads. Returns 1 if it did, 0 at the end of the links, or -errno. */
static int follow_link(ferry_target *target)
{
    char text[PATH_MAX];
    const int length =
        FERRY_SYSCALL(readlinkat(target->directory, target->name, text, sizeof text - 1));
    if (length < 0 && length != -EINVAL && length != -ENOENT)
        return length;
    struct statfs system;
    /* What one of /proc's links says is only a description. */
    target->is_descriptor =
        fstatfs(target->directory, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
    if (length < 0 || target->is_descriptor)
        return 0;
    text[length] = '\0';
    const int rc = set_name(target, text);
    const int next = rc < 0 ? rc : ferry_open_parent_at(target->directory, text);
    if (next < 0)
        return next;
    close(target->directory);
    target->directory = next;
    return 1;
}

/* A link to a descriptor, such as /dev/stdout, is followed even where others are replaced. */
static int follow_links(ferry_target *target, bool follows_all)
{
    ferry_target end = *target;
    end.directory = FERRY_SYSCALL(fcntl(target->directory, F_DUPFD_CLOEXEC, 0));
    if (end.directory < 0)
        return end.directory;
    int rc = 1;
    for (int links = 0; rc > 0; links++)
        rc = links > MOST_LINKS ? -ELOOP : follow_link(&end);
    const bool moves = rc == 0 && (follows_all || end.is_descriptor);
    close(moves ? target->directory : end.directory);
    if (moves)
        *target = end;
    const bool leads_nowhere =
        rc == -ENOENT || rc == -ENOTDIR || rc == -ELOOP || rc == -EACCES || rc == -ENAMETOOLONG;
    return leads_nowhere && !follows_all ? 0 : rc;
}

int ferry_target_inspect(ferry_target *target)
{
    struct stat *old = &target->old;
    int rc = FERRY_SYSCALL(fstatat(target->directory, target->name, old, AT_SYMLINK_NOFOLLOW));
    target->exists = rc == 0;
    target->is_link = rc == 0 && S_ISLNK(old->st_mode);
    target->has_old = false;
    if (rc != 0)
        return rc == -ENOENT ? 0 : ferry_errno_error(rc, target->path, "cannot open");
    if (target->is_link && (fstatat(target->directory, target->name, old, 0) < 0 ||
                            (S_ISDIR(old->st_mode) && !target->is_descriptor)))
        return 0;
    rc = ferry_require_regular(target->path, old->st_mode);
    target->has_old = rc == 0;
    return rc;
}

int ferry_target_find(ferry_target *target, const char *path, bool as_open)
{
    *target = (ferry_target){.path = path, .directory = -1};
    int rc = *path ? set_name(target, path) : -ENOENT;
    if (rc < 0)
        return ferry_errno_error(rc, path, "cannot open");
    target->directory = ferry_open_parent(path, path);
    rc = target->directory < 0 ? target->directory : ferry_target_inspect(target);
    if (rc == 0 && as_open && target->exists) {
        /* Also the kernel's verdict on following the link, which it may forbid in /tmp. */
        rc = FERRY_SYSCALL(faccessat(target->directory, target->name, W_OK, AT_EACCESS));
        if (rc < 0 && rc != -ENOENT)
            return ferry_errno_error(rc, path, "cannot write to this file");
        rc = 0;
    }
    if (rc < 0 || !target->is_link)
        return rc;
    rc = follow_links(target, as_open);
    return rc < 0 ? ferry_errno_error(rc, path, "cannot follow this link")
                  : ferry_target_inspect(target);
}

static struct statx describe(int directory, const char *name)
{
    struct statx found = {0};
    if (statx(directory, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_MODE | STATX_UID,
              &found) < 0)
        found = (struct statx){0};
    return found;
}

const ferry_obstacle *ferry_target_obstacle(const ferry_target *target)
{
    static const ferry_obstacle descriptor = {-EOPNOTSUPP, "it names an open descriptor", false};
    static const ferry_obstacle mount = {-EBUSY, "it is a mount point", false};
    static const ferry_obstacle append_only = {-EPERM, "its directory is append-only", false};
    static const ferry_obstacle sticky = {
        -EPERM, "it is another user's, in a directory with the sticky bit", false};
    if (target->is_descriptor)
        return &descriptor;
    const struct statx directory = describe(target->directory, "");
    if (directory.stx_attributes & IS_APPEND_ONLY)
        return &append_only;
    if (!target->exists || target->is_link)
        return NULL;
    /* Linux says so from 5.8 on. Before that, the rename finds it out. */
    if (describe(target->directory, target->name).stx_attributes & IS_MOUNT_ROOT)
        return &mount;
    const uid_t user = geteuid();
    const bool is_foreign = user != 0 && user != target->old.st_uid && user != directory.stx_uid;
    return is_foreign && (directory.stx_mode & S_ISVTX) ? &sticky : NULL;
}

static bool is_old_file(const ferry_target *target, int fd)
{
    /* From the kernel's cache, so that some other mount which hangs is not waited for. */
    struct statx found = {0};
    return statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &found) == 0 &&
           found.stx_ino == target->old.st_ino &&
           makedev(found.stx_dev_major, found.stx_dev_minor) == target->old.st_dev;
}

void ferry_mark_as_save(int fd)
{
    /* A field of the open file that nothing else uses: without O_ASYNC, no signal is sent. */
    (void)fcntl(fd, F_SETSIG, SIGURG);
}

bool ferry_target_is_open(const ferry_target *target, bool for_writing)
{
    DIR *listing = opendir("/proc/self/fd");
    if (!listing)
        return false;
    bool is_open = false;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
    for (const struct dirent *entry; !is_open && (entry = readdir(listing));) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        if (*entry->d_name == '.' || !is_old_file(target, fd))
            continue;
        const int flags = fcntl(fd, F_GETFL);
        is_open = flags >= 0 && (!for_writing || (flags & O_ACCMODE) != O_RDONLY) &&
                  fcntl(fd, F_GETSIG) == 0;
    }
    closedir(listing);
    return is_open;
}

bool ferry_target_is_open_anywhere(const ferry_target *target)
{
    const int fd = FERRY_SYSCALL(
        openat(target->directory, target->name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (fd < 0)
        return true;
    /* Only a file's sole opener gets this lease. Breaking it would send SIGIO, which kills. */
    const bool is_alone = fcntl(fd, F_SETSIG, SIGURG) == 0 && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
    if (is_alone) /* Closing would leave it to any forked child. */
        (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    close(fd);
    return !is_alone;
}

bool ferry_target_is_mapped(const ferry_target *target, bool is_local)
{
    /* Btrfs and overlayfs list another device than stat gives. */
    char wanted[48];
    const struct stat *old = &target->old;
    if (is_local)
        (void)snprintf(wanted, sizeof wanted, " %ju ", (uintmax_t)old->st_ino);
    else
        (void)snprintf(wanted, sizeof wanted, " %02x:%02x %ju ", major(old->st_dev),
                       minor(old->st_dev), (uintmax_t)old->st_ino);

    const int fd = FERRY_SYSCALL(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return fd != -ENOENT;
    /* Each read follows the end of the one before, in case a line was cut there. */
    char text[8192] = {0};
    const size_t kept = sizeof wanted;
    int length;
    bool is_found = false;
    while (!is_found && (length = FERRY_SYSCALL(read(fd, text + kept, sizeof text - kept))) > 0) {
        is_found = memmem(text, kept + (size_t)length, wanted, strlen(wanted));
        memmove(text, text + length, kept);
    }
    close(fd);
    return is_found || length < 0;
}
