/* What the file system that holds a directory allows a save to do. Errors are not recorded. */
#ifndef FERRY_OS_MOUNT_H
#define FERRY_OS_MOUNT_H

#include <stdbool.h>

typedef enum ferry_mount_kind {
    FERRY_MOUNT_LOCAL,   /* This kernel's alone, so its locks reach every user. */
    FERRY_MOUNT_CLUSTER, /* Does all that a local one does, but its locks may bind one host. */
    FERRY_MOUNT_OTHER    /* FUSE and the like: only trying shows what it does. */
} ferry_mount_kind;

/* Returns the ferry_mount_kind, or -errno. */
int ferry_mount_kind_of(int directory);

typedef struct ferry_mount_abilities {
    bool renames;
    bool replaces;        /* Renames over a file. */
    bool renames_open;    /* Renames a file that is open, and removes files. */
    bool writes_anywhere; /* Takes writes in any order, and sets a file's size. */
} ferry_mount_abilities;

/*
 * Find out by trying, with entries that are gone on return. Nothing is remembered: a later mount
 * gets the same device number, and rules can differ by directory. Returns 0 or -errno.
 */
int ferry_mount_probe(int directory, ferry_mount_abilities *can);

/*
 * Likewise: whether a file can't be resized, written in any order, read while it is written, or
 * removed. A mount with no rename is taken for a bucket, and is not tried.
 */
bool ferry_mount_refuses_updates(int directory);

#endif
