/* Writing files for the user, without ever changing one that this program did not make. */
#ifndef CLI_TUNE_OWN_FILE_H
#define CLI_TUNE_OWN_FILE_H

#include <stdbool.h>
#include <stddef.h>

typedef struct own_file {
    const char *path;
    const char *opening; /**< For fnmatch(): how every such file starts. */
    bool makes_directories;
} own_file;

/* Both return an exit status, having complained. */

/** Before long work: see that the file could be written. */
int own_file_check(const own_file *file);

/** Create or replace it, atomically. A symlink stays, and the file that it leads to changes. */
int own_file_write(const own_file *file, const char *data, size_t size);

#endif
