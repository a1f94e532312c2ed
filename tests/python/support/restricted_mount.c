/*
 * Usage: restricted_mount BACKING RESTRICTION,... MOUNT_POINT
 *
 * A FUSE pass-through that refuses what object stores' and other mounts refuse. Requests are served
 * by several threads, so writes that are sent together can arrive in any order.
 */
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_HANDLES = 1024 };

static int backing;
static char restrictions[512];
/* For each descriptor: its file's inode, or 0, and where a write in order would start. */
static _Atomic ino_t inodes[MOST_HANDLES];
static _Atomic off_t ends[MOST_HANDLES];

static bool has(const char *restriction)
{
    char word[64];
    snprintf(word, sizeof word, ",%s,", restriction);
    return strstr(restrictions, word);
}

static const char *local(const char *path)
{
    return path[1] ? path + 1 : ".";
}

static int result(long rc)
{
    return rc < 0 ? -errno : (int)rc;
}

static bool is_open(const char *path)
{
    struct stat status;
    const bool exists = lstat(local(path), &status) == 0;
    for (int fd = 0; exists && fd < MOST_HANDLES; fd++)
        if (inodes[fd] == status.st_ino)
            return true;
    return false;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file)
{
    return result(file ? fstat((int)file->fh, status) : lstat(local(path), status));
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    (void)offset, (void)file, (void)flags;
    DIR *listing = opendir(local(path));
    if (!listing)
        return -errno;
    for (const struct dirent *entry; (entry = readdir(listing));)
        fill(buffer, entry->d_name, NULL, 0, 0);
    return result(closedir(listing));
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file)
{
    const int access = file->flags & O_ACCMODE;
    if (has("write_only") && access == O_RDWR)
        return -EINVAL;
    if (has("no_hidden") && (file->flags & O_CREAT) && strstr(path, "/.tensorferry"))
        return -EACCES;
    if (has("in_order") && access != O_RDONLY && !(file->flags & (O_TRUNC | O_CREAT)))
        return -EPERM;
    const int fd = open(local(path), file->flags & ~O_DIRECT, mode);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return -errno;
    if (fd >= MOST_HANDLES)
        return -EMFILE;
    inodes[fd] = status.st_ino;
    ends[fd] = 0;
    file->fh = (uint64_t)fd;
    file->direct_io = has("uncached");
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    return on_create(path, 0, file);
}

static int on_release(const char *path, struct fuse_file_info *file)
{
    (void)path;
    if (has("no_rename_open")) /* The kernel does not wait for this, so neither does close. */
        usleep(2000);
    inodes[file->fh] = 0;
    return result(close((int)file->fh));
}

static int on_read(const char *path, char *into, size_t size, off_t offset,
                   struct fuse_file_info *file)
{
    (void)path;
    if (has("in_order") && ends[file->fh])
        return -EBADF;
    return result(pread((int)file->fh, into, size, offset));
}

static int on_write(const char *path, const char *data, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    (void)path;
    if (has("in_order") && offset != ends[file->fh])
        return -EINVAL;
    const ssize_t count = pwrite((int)file->fh, data, size, offset);
    ends[file->fh] += count > 0 ? count : 0;
    return result(count);
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *file)
{
    if (has("no_truncate"))
        return -EOPNOTSUPP;
    return result(file ? ftruncate((int)file->fh, size) : truncate(local(path), size));
}

static int on_rename(const char *from, const char *to, unsigned flags)
{
    if (has("no_rename"))
        return -ENOSYS;
    struct stat status;
    if (has("rename_is_xdev"))
        return -EXDEV;
    if (has("no_replace") && lstat(local(to), &status) == 0)
        return -EEXIST;
    if (has("no_rename_open") && (is_open(from) || is_open(to)))
        return -EBUSY;
    /* As where renaming means copying, and that has a limit. No small trial shows it. */
    if (has("no_rename_large") && lstat(local(from), &status) == 0 && status.st_size > 100000)
        return -EXDEV;
    return result(renameat2(AT_FDCWD, local(from), AT_FDCWD, local(to), flags));
}

static int on_unlink(const char *path)
{
    return has("no_unlink") ? -EPERM : result(unlink(local(path)));
}

static int on_mkdir(const char *path, mode_t mode)
{
    return result(mkdir(local(path), mode));
}

static int on_rmdir(const char *path)
{
    return result(rmdir(local(path)));
}

static int on_chmod(const char *path, mode_t mode, struct fuse_file_info *file)
{
    (void)file;
    return has("no_chmod") ? -EPERM : result(chmod(local(path), mode));
}

/* Nothing here has to outlast a power cut. */
static int on_fsync(const char *path, int only_data, struct fuse_file_info *file)
{
    (void)path, (void)only_data, (void)file;
    return has("no_fsync") ? -EOPNOTSUPP : 0;
}

static int on_fsyncdir(const char *path, int only_data, struct fuse_file_info *file)
{
    (void)path, (void)only_data, (void)file;
    return has("fsyncdir_unsupported") ? -EOPNOTSUPP : has("fsyncdir_invalid") ? -EINVAL : 0;
}

/* Only now: libfuse moves to the root directory as it starts. */
static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    (void)connection, (void)config;
    if (fchdir(backing) < 0)
        _exit(2);
    return NULL;
}

int main(int argc, char **argv)
{
    static const struct fuse_operations operations = {
        .init = on_init,
        .getattr = on_getattr,
        .readdir = on_readdir,
        .create = on_create,
        .open = on_open,
        .release = on_release,
        .read = on_read,
        .write = on_write,
        .truncate = on_truncate,
        .rename = on_rename,
        .unlink = on_unlink,
        .mkdir = on_mkdir,
        .rmdir = on_rmdir,
        .chmod = on_chmod,
        .fsync = on_fsync,
        .fsyncdir = on_fsyncdir,
    };
    if (argc != 4 || (backing = open(argv[1], O_RDONLY | O_DIRECTORY)) < 0)
        return 2;
    snprintf(restrictions, sizeof restrictions, ",%s,", argv[2]);
    char *arguments[] = {argv[0], "-f", "-omax_idle_threads=10", argv[3], NULL};
    return fuse_main(4, arguments, &operations, NULL);
}
