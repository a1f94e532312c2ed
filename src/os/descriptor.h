/* Opening, sizing and syncing regular files. Failures are recorded under path. */
#ifndef FERRY_OS_DESCRIPTOR_H
#define FERRY_OS_DESCRIPTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

/* Repeats a system call while it gives EINTR. Evaluates to its result, or -errno. */
#define FERRY_SYSCALL(call)                                                                        \
    __extension__({                                                                                \
        long call_result;                                                                          \
        while ((call_result = (call)) < 0 && errno == EINTR) {                                     \
        }                                                                                          \
        (int)(call_result < 0 ? -errno : call_result);                                             \
    })

/* A name for an open file, even one that has no other. */
typedef struct ferry_fd_name {
    char text[32];
} ferry_fd_name;
ferry_fd_name ferry_name_of_fd(int fd);

/* Returns 0 for a regular file, and otherwise an error that says what it is. */
int ferry_require_regular(const char *path, mode_t mode);

/* Returns the descriptor. Never hangs on a FIFO. */
int ferry_open_regular(const char *path, int flags, struct stat *status);

int ferry_fd_size(int fd, const char *path, uint64_t *size);
/* Likewise, but a network file system asks its server, since another host may have changed it. */
int ferry_fd_fresh_size(int fd, const char *path, uint64_t *size);
int ferry_fd_resize(int fd, const char *path, uint64_t size);

/* Give a range disk space, where the file system can, and leave the size. Returns 0 or -errno. */
int ferry_fd_allocate(int fd, uint64_t offset, uint64_t size);

/* Grow a file of old_size to new_size, with blocks allocated from start on. All or nothing. */
int ferry_fd_grow(int fd, const char *path, uint64_t old_size, uint64_t start, uint64_t new_size);

int ferry_fd_sync(int fd, const char *path);
/* For a save, which goes ahead on a file system that has no fsync. */
int ferry_fd_sync_if_offered(int fd, const char *path);
int ferry_fd_close(int fd, const char *path);

/* Open the directory that holds name. Returns a descriptor for the *at calls and for syncing. */
int ferry_open_parent(const char *name, const char *path);
/* The same, relative to a directory. Returns -errno, unrecorded. */
int ferry_open_parent_at(int directory, const char *name);

/* Make a directory's entries durable, if its file system can. member is any open file in it. */
int ferry_sync_directory(int directory, int member, const char *path);

/* Make an open file's name durable, wherever symlinks or chdir have led since it was opened. */
int ferry_sync_name(int fd, const char *path);

/* Advisory locks on one byte that belong to the open file, not the process. */
bool ferry_fd_has_locks(int fd);
/* Returns 1 if taken, 0 if another such lock has it, or an error. */
int ferry_fd_try_lock(int fd, const char *path, uint64_t offset);
int ferry_fd_unlock(int fd, const char *path, uint64_t offset);

#endif
