/*
 * Temporary names that no process on any host uses twice. Each says who made it, so a leftover is
 * known without a lock, which another host might not see. Errors are not recorded.
 */
#ifndef FERRY_OS_TEMPORARY_H
#define FERRY_OS_TEMPORARY_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct ferry_temporary {
    char text[112];
} ferry_temporary;

ferry_temporary ferry_temporary_name(void);

/* Returns the descriptor of a new, empty file, or -errno. name is set only on success. */
int ferry_temporary_create(int directory, mode_t mode, ferry_temporary *name);

/* Remove those that this host's dead processes have left. */
void ferry_temporary_remove_leftovers(int directory);

/* Remove a file unless its writer has it locked. Returns whether the name is free now. */
bool ferry_remove_unless_locked(int directory, const char *name);

/* Returns 1 if the name leads to the open file, 0 if not, or -errno. */
int ferry_is_named(int fd, int directory, const char *name);

/* Whether -errno says that the mount or this user may not do a thing, and not that it failed. */
bool ferry_is_refusal(int rc);

/*
 * Some mounts leave an open file's name alone, and hear of its close a moment late. So these two
 * try again for a while. while_open is the -errno that such a rename gives, or 0 if it works.
 */
int ferry_rename_closed(int directory, const char *from, const char *to, int while_open);
int ferry_temporary_remove(int directory, const char *name, int flags);

#endif
