/* Where a save goes, what is there now, and whether a rename can replace that. */
#ifndef FERRY_OS_TARGET_H
#define FERRY_OS_TARGET_H

#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>

/* Why a path is written in place. */
typedef struct ferry_obstacle {
    int code;
    const char *reason;
    bool is_mount_wide;
} ferry_obstacle;

typedef struct ferry_target {
    const char *path; /* The caller's, which must outlive this. */
    int directory;    /* Held, so that chdir and renames above it change nothing. */
    char name[NAME_MAX + 1];
    bool is_descriptor; /* The name is one of /proc's links to an open file. */

    /* As last inspected. */
    bool exists;
    bool is_link;
    bool has_old; /* It is a regular file, or leads to one. */
    struct stat old;
} ferry_target;

/*
 * Open the directory, and inspect the name. With as_open, a symlink is followed and the file must
 * be writable. On failure too, the caller closes directory unless that is negative.
 */
int ferry_target_find(ferry_target *target, const char *path, bool as_open);

/* Look again. Anything but a regular file is refused, and so is a link to a device or a pipe. */
int ferry_target_inspect(ferry_target *target);

/* Whether writing it in place empties an old file. A link to one is removed instead. */
static inline bool ferry_target_is_emptied(const ferry_target *target)
{
    return target->has_old && (!target->is_link || target->is_descriptor);
}

/* What keeps a rename from replacing it, whatever the file system, or NULL. */
const ferry_obstacle *ferry_target_obstacle(const ferry_target *target);

/* Whether this process has the old file open, or open for writing. */
bool ferry_target_is_open(const ferry_target *target, bool for_writing);

/* Whether any process may have it open. Only for a local file system. */
bool ferry_target_is_open_anywhere(const ferry_target *target);

/* Keep a descriptor from counting there: another thread's save has it open for a moment. */
void ferry_mark_as_save(int fd);

/* Whether this process may have the old file mapped. */
bool ferry_target_is_mapped(const ferry_target *target, bool is_local);

#endif
