/* What kind of storage a file lies on. */
#ifndef FERRY_OS_DRIVE_H
#define FERRY_OS_DRIVE_H

typedef enum ferry_storage {
    FERRY_STORAGE_OTHER,
    FERRY_STORAGE_NVME, /* ext4 or XFS, on an NVMe drive or a RAID of nothing else. */
    FERRY_STORAGE_NFS_OVER_RDMA,
    FERRY_STORAGE_LUSTRE,
    FERRY_STORAGE_WEKA,
    FERRY_STORAGE_GPFS,
    FERRY_STORAGE_BEEGFS
} ferry_storage;

ferry_storage ferry_storage_under(int fd);

#endif
