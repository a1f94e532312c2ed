/* Giving a new file the owner, mode and access list of the one that it replaces. */
#ifndef FERRY_OS_PERMISSIONS_H
#define FERRY_OS_PERMISSIONS_H

#include <sys/stat.h>

/* As far as the file system and this user can. old is the status of the file at path. */
int ferry_copy_permissions(int fd, const char *path, const struct stat *old);

#endif
