/*
 * The new file has no name (O_TMPFILE) until the moment before its rename, where the file
 * system allows. Its temporary name is derived from the target's, and it is locked while its
 * writer lives, so the next replacement of that target finds and removes a leftover.
 */
#include "os/replace.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/error.h"
#include "os/descriptor.h"

/* How many replacements of one path may hold a temporary name at once. */
enum { MAX_RIVALS = 4096 };
static const char access_list[] = "system.posix_acl_access";

/* Returns 1 if the name leads to the open file, 0 if not, or -errno. */
static int is_named(int fd, int directory, const char *name)
{
    struct stat opened, named;
    if (fstat(fd, &opened) < 0 || fstatat(directory, name, &named, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -errno;
    return opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/* Returns whether the name was a dead writer's, and is free now. */
static bool remove_leftover(int directory, const char *name)
{
    int flags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    int fd = openat(directory, name, O_RDWR | flags); /* NFS locks need write access. */
    if (fd < 0)
        fd = openat(directory, name, O_RDONLY | flags);
    if (fd < 0)
        return false;
    bool removed = flock(fd, LOCK_EX | LOCK_NB) == 0 && is_named(fd, directory, name) > 0 &&
                   unlinkat(directory, name, 0) == 0;
    close(fd);
    return removed;
}

static int create_named(ferry_replacement *replacement, const char *name, mode_t mode)
{
    int fd = FERRY_SYSCALL(
        openat(replacement->directory, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (fd < 0)
        return fd;
    /* Until it is locked, a rival may take it for a leftover. */
    bool lost = flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK;
    if (lost || is_named(fd, replacement->directory, name) <= 0) {
        close(fd);
        return -EEXIST;
    }
    replacement->holder = fd;
    return 0;
}

static int link_unnamed(const ferry_replacement *replacement, const char *name)
{
    return FERRY_SYSCALL(linkat(AT_FDCWD, ferry_name_of_fd(replacement->holder).text,
                                replacement->directory, name, AT_SYMLINK_FOLLOW));
}

/* Give the file a temporary name, creating it with mode if it does not exist yet. */
static int take_temporary_name(ferry_replacement *replacement, mode_t mode)
{
    uint64_t hash = 0xcbf29ce484222325U; /* FNV-1a, so that long names fit. */
    for (const char *letter = replacement->name; *letter; letter++)
        hash = (hash ^ (unsigned char)*letter) * 0x100000001b3U;

    int rc = -EEXIST;
    char name[sizeof replacement->temporary];
    for (unsigned tries = 0, rival = 0; rc == -EEXIST && tries < MAX_RIVALS; tries++) {
        (void)snprintf(name, sizeof name, ".tensorferry-%016" PRIx64 "-%u.tmp", hash, rival);
        rc = replacement->holder < 0 ? create_named(replacement, name, mode)
                                     : link_unnamed(replacement, name);
        if (rc == -EEXIST && !remove_leftover(replacement->directory, name))
            rival++;
    }
    if (rc < 0)
        return ferry_fail(rc, replacement->path, "cannot create a file beside it");
    memcpy(replacement->temporary, name, sizeof name);
    return 0;
}

static int create(ferry_replacement *replacement, mode_t mode)
{
    int fd =
        FERRY_SYSCALL(openat(replacement->directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    /* Only /proc can give it a name later. */
    if (fd >= 0 && access(ferry_name_of_fd(fd).text, F_OK) == 0) {
        flock(fd, LOCK_EX | LOCK_NB);
        replacement->holder = fd;
        return 0;
    }
    if (fd >= 0)
        close(fd);
    return take_temporary_name(replacement, mode);
}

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

static int copy_permissions(int fd, const char *path, const struct stat *old)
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
    if (rc < 0 && rc != -EPERM && rc != -EOPNOTSUPP && rc != -ENOSYS)
        return ferry_fail(rc, path, "cannot keep its permissions");
    return 0;
}

/* Returns 1 and fills old if there are permissions to keep, 0 if not, or an error. */
static int inspect_target(const ferry_replacement *replacement, struct stat *old)
{
    const char *name = *replacement->name ? replacement->name : ".";
    int rc = FERRY_SYSCALL(fstatat(replacement->directory, name, old, AT_SYMLINK_NOFOLLOW));
    if (rc != 0)
        return rc == -ENOENT ? 0 : ferry_fail(rc, replacement->path, "cannot open");
    if (S_ISLNK(old->st_mode))
        return fstatat(replacement->directory, name, old, 0) == 0 && S_ISREG(old->st_mode);
    rc = ferry_require_regular(replacement->path, old->st_mode);
    return rc < 0 ? rc : 1;
}

static int create_like_target(ferry_replacement *replacement)
{
    struct stat old;
    int has_old = inspect_target(replacement, &old);
    if (has_old < 0)
        return has_old;
    /* Private until it has the old one's permissions; otherwise the umask decides. */
    int rc = create(replacement, has_old ? 0600 : 0666);
    if (rc == 0 && has_old)
        rc = copy_permissions(replacement->holder, replacement->path, &old);
    if (rc < 0)
        return rc;
    int fd = fcntl(replacement->holder, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? ferry_fail(-errno, replacement->path, "cannot open") : fd;
}

int ferry_replacement_begin(ferry_replacement *replacement, const char *path)
{
    const char *slash = strrchr(path, '/');
    *replacement = (ferry_replacement){
        .path = path, .name = slash ? slash + 1 : path, .directory = -1, .holder = -1};
    if (!*path)
        return ferry_fail(-ENOENT, path, "cannot open");
    replacement->directory = ferry_open_parent(path, path);
    if (replacement->directory < 0)
        return replacement->directory;
    int fd = create_like_target(replacement);
    if (fd < 0)
        ferry_replacement_end(replacement);
    return fd;
}

int ferry_replacement_publish(ferry_replacement *replacement, bool durable)
{
    const char *path = replacement->path;
    int directory = replacement->directory;
    struct stat old;
    int rc = inspect_target(replacement, &old); /* A FIFO may have appeared meanwhile. */
    if (rc >= 0 && !*replacement->temporary)
        rc = take_temporary_name(replacement, 0);
    if (rc < 0)
        return rc;
    rc = is_named(replacement->holder, directory, replacement->temporary);
    if (rc == 0)
        return ferry_refuse(-ESTALE, path, "its new contents were removed while being written");
    if (rc > 0)
        rc = FERRY_SYSCALL(
            renameat(directory, replacement->temporary, directory, replacement->name));
    if (rc < 0)
        return ferry_fail(rc, path, "cannot replace");
    replacement->temporary[0] = '\0';
    return durable ? ferry_sync_directory(directory, replacement->holder, path) : 0;
}

int ferry_replacement_remove_name(ferry_replacement *replacement)
{
    const char *name = replacement->temporary;
    int rc = *name ? is_named(replacement->holder, replacement->directory, name) : 0;
    if (rc > 0)
        rc = FERRY_SYSCALL(unlinkat(replacement->directory, name, 0));
    if (rc == 0)
        replacement->temporary[0] = '\0';
    return rc;
}

void ferry_replacement_end(ferry_replacement *replacement)
{
    /* If the name stays, the next replacement of this path removes it. */
    (void)ferry_replacement_remove_name(replacement);
    ferry_replacement_forget(replacement);
}

void ferry_replacement_forget(ferry_replacement *replacement)
{
    if (replacement->holder >= 0)
        close(replacement->holder);
    if (replacement->directory >= 0)
        close(replacement->directory);
    replacement->holder = replacement->directory = -1;
    replacement->temporary[0] = '\0';
}
