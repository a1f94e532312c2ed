/* Atomic replacement: a new file is written out of sight, then takes a path's place. */
#ifndef FERRY_OS_REPLACE_H
#define FERRY_OS_REPLACE_H

#include <stdbool.h>

typedef struct ferry_replacement {
    const char *path;   /* The caller's, which must outlive this. */
    const char *name;   /* Its last component. */
    int directory;      /* Held, so that chdir and renames above it change nothing. */
    int holder;         /* Keeps the new file locked, so that nobody takes it for a leftover. */
    char temporary[48]; /* Its name until published; empty while it has none. */
} ferry_replacement;

/* Returns a descriptor for the new, empty file. The caller closes that. */
int ferry_replacement_begin(ferry_replacement *replacement, const char *path);

/* Put the finished file in place. Sync and close the caller's descriptor first. */
int ferry_replacement_publish(ferry_replacement *replacement, bool durable);

/* Take the temporary name away, if the file has one. Returns 0 or -errno, unrecorded. */
int ferry_replacement_remove_name(ferry_replacement *replacement);

/* Ends every begun replacement, and removes the new file unless it was published. */
void ferry_replacement_end(ferry_replacement *replacement);

/* Ends one in a forked child, leaving the file to the parent. */
void ferry_replacement_forget(ferry_replacement *replacement);

#endif
