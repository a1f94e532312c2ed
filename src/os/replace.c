/*
 * The new file has no name (O_TMPFILE) until the moment before its rename, where the file system
 * allows. On a local one, the name for that moment is derived from the target's and locked while
 * its writer lives, so a leftover is found without listing the directory. Any other is unique.
 */
#include "os/replace.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/error.h"
#include "os/descriptor.h"
#include "os/direct.h"
#include "os/in_place.h"
#include "os/permissions.h"

/* How many replacements of one path may hold a temporary name at once. */
enum { MAX_RIVALS = 4096 };

static const ferry_obstacle
    no_rename = {-EOPNOTSUPP, "its file system cannot rename files", true},
    no_replace = {-EOPNOTSUPP, "its file system cannot rename over a file", true},
    no_new_files = {-EACCES, "no file can be made beside it", false},
    held_open = {-EBUSY, "this process has it open for writing, and would keep the old file",
                 false},
    refused_rename = {-EPERM, "the new file could not be renamed to it", false};

/* ---- The new file ---- */

static void hold(ferry_replacement *replacement, int fd)
{
    flock(fd, LOCK_EX | LOCK_NB);
    ferry_mark_as_save(fd);
    replacement->holder = fd;
}

/* Returns 0 or -errno, unrecorded. */
static int create(ferry_replacement *replacement, mode_t mode)
{
    const int directory = replacement->target.directory;
    int fd = -1;
    if (replacement->mount != FERRY_MOUNT_OTHER)
        fd = FERRY_SYSCALL(openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    /* Only /proc can give it a name later. */
    if (fd >= 0 && access(ferry_name_of_fd(fd).text, F_OK) < 0) {
        close(fd);
        fd = -1;
    }
    if (fd < 0 || replacement->mount != FERRY_MOUNT_LOCAL)
        ferry_temporary_remove_leftovers(directory);
    if (fd < 0)
        fd = ferry_temporary_create(directory, mode, &replacement->temporary);
    if (fd < 0)
        return fd;
    hold(replacement, fd);
    return 0;
}

/* Returns 0 or -errno, unrecorded. */
static int link_as(ferry_replacement *replacement, const ferry_temporary *name)
{
    const int rc =
        FERRY_SYSCALL(linkat(AT_FDCWD, ferry_name_of_fd(replacement->holder).text,
                             replacement->target.directory, name->text, AT_SYMLINK_FOLLOW));
    if (rc == 0)
        replacement->temporary = *name;
    return rc;
}

/* Returns 0 or -errno, unrecorded. */
static int take_temporary_name(ferry_replacement *replacement)
{
    ferry_temporary name;
    if (replacement->mount != FERRY_MOUNT_LOCAL) {
        name = ferry_temporary_name();
        return link_as(replacement, &name);
    }
    uint64_t hash = 0xcbf29ce484222325U; /* FNV-1a, so that long names fit. */
    for (const char *letter = replacement->target.name; *letter; letter++)
        hash = (hash ^ (unsigned char)*letter) * 0x100000001b3U;

    int rc = -EEXIST;
    for (unsigned tries = 0, rival = 0; rc == -EEXIST && tries < MAX_RIVALS; tries++) {
        (void)snprintf(name.text, sizeof name.text, ".tensorferry-%016" PRIx64 "-%u.tmp", hash,
                       rival);
        rc = link_as(replacement, &name);
        if (rc == -EEXIST && !ferry_remove_unless_locked(replacement->target.directory, name.text))
            rival++;
    }
    return rc;
}

static void close_holder(ferry_replacement *replacement)
{
    if (replacement->holder >= 0)
        close(replacement->holder);
    replacement->holder = -1;
}

/* ---- Choosing a method. Each of these leaves a holder, or returns an error. ---- */

static int begin_in_place(ferry_replacement *replacement)
{
    ferry_target *target = &replacement->target;
    replacement->needs_order = true;
    if (ferry_target_is_emptied(target) && target->old.st_size > 0 &&
        ferry_target_is_mapped(target,
                               replacement->mount != FERRY_MOUNT_OTHER || target->is_descriptor)) {
        /* What is about to be saved may be that mapping, so the old file has to last. */
        const char *given = secure_getenv("TMPDIR"), *place = given && *given ? given : "/var/tmp";
        const int fd = FERRY_SYSCALL(open(place, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
        if (fd < 0)
            return ferry_errno_error(
                fd, target->path,
                "this process maps it, so its new contents must wait elsewhere, but "
                "%s takes no unnamed file (set TMPDIR, or drop the mapping)",
                place);
        close_holder(replacement);
        replacement->method = FERRY_BY_COPY;
        replacement->holder = fd;
        return 0;
    }
    const bool is_claimed = replacement->holder >= 0;
    const int rc = replacement->before_emptying(replacement->context, target, !is_claimed);
    if (rc < 0)
        return rc;
    if (is_claimed && FERRY_SYSCALL(ftruncate(replacement->holder, 0)) == 0) {
        /* A local temporary file has nothing to lose, and is written at full speed. */
        replacement->needs_order = target->old.st_size > 0;
    } else {
        close_holder(replacement);
        const int fd = ferry_in_place_open(target);
        if (fd < 0)
            return fd;
        replacement->holder = fd;
    }
    replacement->method = FERRY_IN_PLACE;
    replacement->is_unfinished = true;
    return 0;
}

static int refuse(const ferry_replacement *replacement, const ferry_obstacle *obstacle, int code)
{
    return ferry_system_error(
        code, replacement->target.path,
        "cannot be replaced atomically, because %s; save somewhere else, or allow "
        "writing in place",
        obstacle->reason);
}

static int fall_back(ferry_replacement *replacement, const ferry_obstacle *obstacle, int code)
{
    if (replacement->flags & FERRY_OPEN_ATOMIC)
        return refuse(replacement, obstacle, code);
    replacement->obstacle = obstacle;
    return begin_in_place(replacement);
}

static int handle_failed_creation(ferry_replacement *replacement, int rc)
{
    if (!ferry_is_refusal(rc) || (replacement->flags & FERRY_OPEN_SCRATCH))
        return ferry_errno_error(rc, replacement->target.path, "cannot create a file beside it");
    return fall_back(replacement, &no_new_files, rc);
}

static int begin_beside(ferry_replacement *replacement)
{
    const ferry_target *target = &replacement->target;
    /* Private until it has the old one's permissions; otherwise the umask decides. */
    int rc = create(replacement, target->has_old ? 0600 : 0666);
    if (rc < 0)
        return handle_failed_creation(replacement, rc);
    if (replacement->mount != FERRY_MOUNT_OTHER && !(replacement->flags & FERRY_OPEN_SCRATCH)) {
        /* A sandbox can take this call away from any file system. */
        rc = ferry_fd_resize(replacement->holder, target->path, 0);
        replacement->needs_order = ferry_is_refusal(rc);
        if (rc < 0 && !replacement->needs_order)
            return rc;
    }
    return target->has_old ? ferry_copy_permissions(replacement->holder, target->path, &target->old)
                           : 0;
}

static int begin_scratch(ferry_replacement *replacement)
{
    /* A bucket would take the first writes, and then never give them back. */
    if (replacement->mount == FERRY_MOUNT_OTHER &&
        ferry_mount_refuses_updates(replacement->target.directory))
        return ferry_errno_error(-EOPNOTSUPP, replacement->target.path, "cannot update a file");
    return begin_beside(replacement);
}

/* An empty file has nothing to lose, and is often a temporary one that its maker will read. */
static bool is_awaited(const ferry_replacement *replacement)
{
    const ferry_target *target = &replacement->target;
    if (!target->has_old || target->old.st_size > 0 || target->is_link)
        return false;
    if (FERRY_SYSCALL(faccessat(target->directory, target->name, W_OK, AT_EACCESS)) < 0)
        return false;
    const bool looks_further =
        (replacement->flags & FERRY_OPEN_FOLLOW) && replacement->mount == FERRY_MOUNT_LOCAL;
    return looks_further ? ferry_target_is_open_anywhere(target)
                         : ferry_target_is_open(target, false);
}

/* Of saves that could rename instead, only one at a time is written in place, or they would mix. */
static bool has_rival(ferry_replacement *replacement)
{
    if (replacement->mount != FERRY_MOUNT_LOCAL)
        return false;
    const int fd = ferry_in_place_claim(&replacement->target);
    if (fd >= 0)
        replacement->holder = fd;
    return fd == -EAGAIN;
}

static int begin(ferry_replacement *replacement)
{
    const ferry_target *target = &replacement->target;
    const unsigned flags = replacement->flags;
    if (flags & FERRY_OPEN_SCRATCH)
        return begin_scratch(replacement);
    if (flags & FERRY_OPEN_IN_PLACE)
        return begin_in_place(replacement);
    const ferry_obstacle *obstacle = ferry_target_obstacle(target);
    if (obstacle)
        return fall_back(replacement, obstacle, obstacle->code);

    if (replacement->mount == FERRY_MOUNT_OTHER) {
        ferry_mount_abilities can;
        const int rc = ferry_mount_probe(target->directory, &can);
        if (rc < 0)
            return handle_failed_creation(replacement, rc);
        if (!can.renames || (target->exists && !can.replaces))
            return fall_back(replacement, can.renames ? &no_replace : &no_rename, no_rename.code);
        replacement->needs_order = !can.writes_anywhere;
    }
    if (flags & FERRY_OPEN_ATOMIC)
        return begin_beside(replacement);
    const bool is_silent = is_awaited(replacement);
    const bool is_held = is_silent || ((flags & FERRY_OPEN_FOLLOW) && target->has_old &&
                                       ferry_target_is_open(target, true));
    if (!is_held || has_rival(replacement))
        return begin_beside(replacement);
    return is_silent ? begin_in_place(replacement)
                     : fall_back(replacement, &held_open, held_open.code);
}

static int open_duplicate(ferry_replacement *replacement, const char *path)
{
    int rc = ferry_target_find(&replacement->target, path, replacement->flags & FERRY_OPEN_FOLLOW);
    if (rc < 0)
        return rc;
    rc = ferry_mount_kind_of(replacement->target.directory);
    if (rc < 0)
        return ferry_errno_error(rc, path, "cannot examine its file system");
    replacement->mount = (ferry_mount_kind)rc;
    rc = begin(replacement);
    if (rc < 0)
        return rc;
    const int fd = fcntl(replacement->holder, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? ferry_errno_error(-errno, path, "cannot open") : fd;
}

int ferry_replacement_begin(ferry_replacement *replacement, const char *path, unsigned flags,
                            ferry_before_emptying *before_emptying, void *context)
{
    *replacement = (ferry_replacement){.target.directory = -1,
                                       .flags = flags,
                                       .before_emptying = before_emptying,
                                       .context = context,
                                       .holder = -1};
    if (flags & FERRY_OPEN_DISCARD) { /* Nothing is written, so any descriptor will do. */
        replacement->needs_order = true;
        const int fd = FERRY_SYSCALL(open("/", O_PATH | O_CLOEXEC));
        return fd < 0 ? ferry_errno_error(fd, path, "cannot get a descriptor") : fd;
    }
    const int fd = open_duplicate(replacement, path);
    if (fd < 0)
        ferry_replacement_end(replacement);
    return fd;
}

/* ---- Finishing ---- */

int ferry_replacement_sync(const ferry_replacement *replacement, int fd)
{
    if (replacement->method == FERRY_BY_COPY || (replacement->flags & FERRY_OPEN_DISCARD))
        return 0;
    return ferry_fd_sync_if_offered(fd, replacement->target.path);
}

const char *ferry_replacement_advice(const ferry_replacement *replacement, int code)
{
    const ferry_target *target = &replacement->target;
    if ((code == -ENOSPC || code == -EDQUOT) && replacement->method == FERRY_BY_RENAME &&
        target->has_old && target->old.st_size > 0)
        return " beside the old file (free some space, or give up atomicity and write in place)";
    return "";
}

/* Returns 0 or -errno, unrecorded. */
static int rename_into_place(ferry_replacement *replacement)
{
    const ferry_target *target = &replacement->target;
    const char *name = replacement->temporary.text;
    int rc = *name ? 0 : take_temporary_name(replacement);
    if (rc < 0)
        return rc;
    rc = FERRY_SYSCALL(renameat(target->directory, name, target->directory, target->name));
    if (ferry_is_refusal(rc)) {
        close_holder(replacement);
        rc = ferry_rename_closed(target->directory, name, target->name, rc);
    }
    if (rc == 0)
        replacement->temporary.text[0] = '\0';
    return rc;
}

static int copy_into_place(ferry_replacement *replacement, bool durable)
{
    ferry_target *target = &replacement->target;
    if (replacement->holder < 0)
        replacement->holder = FERRY_SYSCALL(openat(target->directory, replacement->temporary.text,
                                                   O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
    if (replacement->holder < 0)
        return ferry_errno_error(replacement->holder, target->path, "cannot read its new contents");
    (void)ferry_direct_disable(replacement->holder);
    replacement->method = FERRY_BY_COPY;
    const int rc = replacement->before_emptying(replacement->context, target, true);
    return rc < 0 ? rc : ferry_in_place_copy(target, replacement->holder, durable);
}

static int put_in_place(ferry_replacement *replacement, bool durable)
{
    const char *path = replacement->target.path;
    int rc = ferry_target_inspect(&replacement->target); /* A FIFO may have appeared meanwhile. */
    if (rc < 0)
        return rc;
    if (replacement->method == FERRY_BY_COPY)
        return copy_into_place(replacement, durable);
    rc = rename_into_place(replacement);
    if (rc == -ENOENT && *replacement->temporary.text)
        return ferry_system_error(-ESTALE, path,
                                  "its new contents were removed while being written");
    if (!ferry_is_refusal(rc))
        return rc < 0 ? ferry_errno_error(rc, path, "cannot replace") : 0;
    /* Nothing foretold this. A finished checkpoint is still worth more than an error. */
    if (replacement->flags & FERRY_OPEN_ATOMIC)
        return refuse(replacement, &refused_rename, rc);
    replacement->obstacle = &refused_rename;
    return copy_into_place(replacement, durable);
}

int ferry_replacement_publish(ferry_replacement *replacement, bool durable)
{
    const ferry_target *target = &replacement->target;
    if (replacement->flags & FERRY_OPEN_DISCARD)
        return 0;
    const int rc = replacement->method == FERRY_IN_PLACE ? 0 : put_in_place(replacement, durable);
    if (rc < 0)
        return rc;
    replacement->is_unfinished = false;
    /* An empty file's name may be as new as one that a rename gives. */
    const bool may_be_new =
        target->old.st_size == 0 && !replacement->obstacle && !target->is_descriptor;
    if (replacement->method != FERRY_BY_RENAME && target->exists && !may_be_new)
        return 0;
    return durable ? ferry_sync_directory(target->directory, replacement->holder, target->path) : 0;
}

int ferry_replacement_remove_name(ferry_replacement *replacement)
{
    char *name = replacement->temporary.text;
    const int rc = *name ? FERRY_SYSCALL(unlinkat(replacement->target.directory, name, 0)) : 0;
    if (rc == 0)
        *name = '\0';
    return rc;
}

void ferry_replacement_end(ferry_replacement *replacement)
{
    /* A local name must go while it is locked. Elsewhere an open file's would linger, or stay. */
    if (replacement->mount == FERRY_MOUNT_LOCAL)
        (void)ferry_replacement_remove_name(replacement);
    const ferry_target *target = &replacement->target;
    /* Another save may have replaced the file meanwhile. */
    const bool must_undo =
        replacement->is_unfinished &&
        (target->is_descriptor ||
         ferry_is_named(replacement->holder, target->directory, target->name) != 0);
    close_holder(replacement);
    if (*replacement->temporary.text)
        (void)ferry_temporary_remove(target->directory, replacement->temporary.text, 0);
    if (must_undo)
        ferry_in_place_undo(target);
    ferry_replacement_forget(replacement);
}

void ferry_replacement_forget(ferry_replacement *replacement)
{
    close_holder(replacement);
    if (replacement->target.directory >= 0)
        close(replacement->target.directory);
    replacement->target.directory = -1;
    replacement->temporary.text[0] = '\0';
    replacement->is_unfinished = false;
}
