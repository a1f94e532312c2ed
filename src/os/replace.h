/*
 * A new file that takes a path's place. It is written out of sight and then renamed, or, where
 * that can't be done, written in place.
 */
#ifndef FERRY_OS_REPLACE_H
#define FERRY_OS_REPLACE_H

#include <stdbool.h>

#include "os/mount.h"
#include "os/target.h"
#include "os/temporary.h"

typedef enum ferry_method {
    FERRY_BY_RENAME,
    FERRY_IN_PLACE,
    FERRY_BY_COPY /* In place, from a finished file elsewhere. */
} ferry_method;

/* Called before the target is emptied or made. It may wait, and then inspects it if asked to. */
typedef int ferry_before_emptying(void *context, ferry_target *target, bool looks_again);

typedef struct ferry_replacement {
    ferry_target target;
    unsigned flags;
    ferry_before_emptying *before_emptying;
    void *context;
    ferry_mount_kind mount;
    ferry_method method;
    /* Why it is not atomic, if the caller should hear of that. */
    const ferry_obstacle *_Atomic obstacle;
    bool needs_order;   /* Write it from start to end, and never set its size. */
    bool is_unfinished; /* The target itself has been opened, and is not whole yet. */
    int holder;         /* Keeps the new file locked, so that nobody takes it for a leftover. */
    ferry_temporary temporary; /* Its name until published; empty while it has none. */
} ferry_replacement;

/* Beside the public FERRY_OPEN_ flags: a file that is never published, so needs no rename. */
#define FERRY_OPEN_SCRATCH (1U << 31)

/* Returns a descriptor for the new, empty file. The caller closes that. path must outlive this. */
int ferry_replacement_begin(ferry_replacement *replacement, const char *path, unsigned flags,
                            ferry_before_emptying *before_emptying, void *context);

/* Make the caller's descriptor durable, as far as its file system has a way to. */
int ferry_replacement_sync(const ferry_replacement *replacement, int fd);

/* What to add to "cannot ..." when writing the new file fails with this code. Usually "". */
const char *ferry_replacement_advice(const ferry_replacement *replacement, int code);

/* Put the finished file in place. Sync and close the caller's descriptor first. */
int ferry_replacement_publish(ferry_replacement *replacement, bool durable);

/* Take the temporary name away, if the file has one. Returns 0 or -errno, unrecorded. */
int ferry_replacement_remove_name(ferry_replacement *replacement);

/* Ends every begun replacement, and removes the new file unless it was published. */
void ferry_replacement_end(ferry_replacement *replacement);

/* Ends one in a forked child, leaving the file to the parent. */
void ferry_replacement_forget(ferry_replacement *replacement);

#endif
