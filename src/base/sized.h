/* Public structs that start with their size, from programs built against any release. */
#ifndef FERRY_BASE_SIZED_H
#define FERRY_BASE_SIZED_H

#include <stddef.h>

/* Copy theirs (NULL for all defaults) into ours, zeroing what their release lacks. */
int ferry_sized_import(void *ours, size_t our_size, const void *theirs, const char *name);

/* Copy as much of ours as theirs has room for, zeroing what this release lacks. */
int ferry_sized_export(void *theirs, const void *ours, size_t our_size, const char *name);

#endif
