#include "os/drive.h"

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "os/file_system.h"

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_nvme(dev_t device)
{
    char place[64], target[PATH_MAX] = "";
    int length =
        snprintf(place, sizeof place, "/sys/dev/block/%u:%u", major(device), minor(device));
    const char *name = readlink(place, target, sizeof target - 1) > 0 ? strrchr(target, '/') : NULL;
    if (!name || !starts_with(name, "/md"))
        return name && starts_with(name, "/nvme");

    (void)snprintf(place + length, sizeof place - (size_t)length, "/slaves");
    DIR *members = opendir(place);
    if (!members)
        return false;
    unsigned drives = 0, others = 0;
    for (const struct dirent *member; (member = readdir(members));)
        if (member->d_name[0] != '.')
            ++*(starts_with(member->d_name, "nvme") ? &drives : &others);
    closedir(members);
    return drives && !others;
}

static bool is_mounted_over_rdma(dev_t device)
{
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts)
        return false;
    char wanted[32], found[sizeof wanted], *line = NULL;
    (void)snprintf(wanted, sizeof wanted, "%u:%u", major(device), minor(device));
    bool is_over_rdma = false;
    for (size_t room = 0; !is_over_rdma && getline(&line, &room, mounts) > 0;)
        is_over_rdma = sscanf(line, "%*s %*s %31s", found) == 1 && strcmp(found, wanted) == 0 &&
                       strstr(strrchr(line, ' '), ",proto=rdma");
    free(line);
    (void)fclose(mounts);
    return is_over_rdma;
}

ferry_storage ferry_storage_under(int fd)
{
    struct statfs system;
    struct stat status;
    if (fstatfs(fd, &system) < 0 || fstat(fd, &status) < 0)
        return FERRY_STORAGE_OTHER;
    switch (system.f_type) {
    case EXT4_SUPER_MAGIC:
    case FERRY_XFS_MAGIC:
        return is_nvme(status.st_dev) ? FERRY_STORAGE_NVME : FERRY_STORAGE_OTHER;
    case NFS_SUPER_MAGIC:
        return is_mounted_over_rdma(status.st_dev) ? FERRY_STORAGE_NFS_OVER_RDMA
                                                   : FERRY_STORAGE_OTHER;
    case FERRY_LUSTRE_MAGIC:
        return FERRY_STORAGE_LUSTRE;
    case FERRY_WEKA_MAGIC:
        return FERRY_STORAGE_WEKA;
    case FERRY_GPFS_MAGIC:
        return FERRY_STORAGE_GPFS;
    case FERRY_BEEGFS_MAGIC:
        return FERRY_STORAGE_BEEGFS;
    default:
        return FERRY_STORAGE_OTHER;
    }
}
