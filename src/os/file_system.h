/* Telling file systems apart, by the type that statfs gives. */
#ifndef FERRY_OS_FILE_SYSTEM_H
#define FERRY_OS_FILE_SYSTEM_H

#include <linux/magic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/vfs.h>

/* Not in the headers of every kernel. */
#define FERRY_BCACHEFS_MAGIC 0xca451a4e
#define FERRY_BEEGFS_MAGIC 0x19830326
#define FERRY_CEPH_MAGIC 0x00c36400
#define FERRY_GPFS_MAGIC 0x47504653
#define FERRY_LUSTRE_MAGIC 0x0bd00bd0
#define FERRY_WEKA_MAGIC 0x18031977
#define FERRY_XFS_MAGIC 0x58465342
#define FERRY_ZFS_MAGIC 0x2fc12fc1

/* Whether it is known to be this kernel's alone. */
static inline bool ferry_file_system_is_local(const struct statfs *system)
{
    switch ((uint32_t)system->f_type) {
    case EXT4_SUPER_MAGIC:
    case FERRY_XFS_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case FERRY_ZFS_MAGIC:
    case FERRY_BCACHEFS_MAGIC:
    case TMPFS_MAGIC:
    case RAMFS_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
        return true;
    default:
        return false;
    }
}

static inline bool ferry_fd_is_in_memory(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

#endif
