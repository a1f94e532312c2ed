/* Reading the small text files of /proc and /sys. */
#ifndef CLI_COMMON_KERNEL_FILES_H
#define CLI_COMMON_KERNEL_FILES_H

#include <stdbool.h>
#include <stdint.h>

typedef struct kernel_text {
    char text[128];
} kernel_text;

/** The rest of the first line that starts with label, trimmed. "" if there is none. */
kernel_text kernel_field(int directory, const char *path, const char *label);

/** The number that starts that field, or UINT64_MAX. */
uint64_t kernel_number(int directory, const char *path, const char *label);

typedef struct mount_entry {
    char point[4096], type[64], source[4096];
} mount_entry;

/** Find the mount that holds an open file. */
bool kernel_mount_of(int fd, mount_entry *mount);

#endif
