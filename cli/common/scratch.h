/* Files without names: the kernel frees them however the process ends. */
#ifndef CLI_COMMON_SCRATCH_H
#define CLI_COMMON_SCRATCH_H

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct scratch_file {
    int fd;
    char path[32]; /**< Opens the file again, in this process. */
} scratch_file;

/** Make an empty file on directory's file system. Returns 0 or a negative errno. */
int scratch_create(const char *directory, scratch_file *file);

/** The directory itself, for what only asks about its file system. */
int scratch_open_directory(const char *directory, scratch_file *file);

void scratch_close(scratch_file *file);

/** Drop a synced file from the page cache. Returns whether its first size bytes all left. */
bool scratch_evict(const scratch_file *file, uint64_t size);

/**
 * Fill data with plain pread, so that the engine is not its own witness. Returns how many bytes
 * came, and if that is less than size, sets why.
 */
size_t scratch_read(const scratch_file *file, void *data, size_t size, uint64_t offset,
                    const char **why);

/** While a trial file has a name, so that no signal leaves it behind. Returns the old mask. */
sigset_t block_signals(void);

#endif
