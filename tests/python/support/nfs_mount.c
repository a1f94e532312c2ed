/* Preloaded, it puts every file on NFS, and the file MOUNTINFO in the place of the kernel's list.
 */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

int fstatfs(int fd, struct statfs *system)
{
    const int rc = (int)syscall(SYS_fstatfs, fd, system);
    system->f_type = NFS_SUPER_MAGIC;
    return rc;
}

FILE *fopen(const char *path, const char *mode)
{
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(strcmp(path, "/proc/self/mountinfo") ? path : getenv("MOUNTINFO"), mode);
}

int fstatfs64(int fd, struct statfs64 *system) __attribute__((alias("fstatfs")));
FILE *fopen64(const char *path, const char *mode) __attribute__((alias("fopen")));
