/* doctor: the directory and its file system. */
#include <errno.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <tensorferry.h>

#include "common/kernel_files.h"
#include "common/text.h"
#include "doctor/checks.h"
#include "os/direct.h"

#define LITTLE_SPACE (UINT64_C(1) << 30)

static const char *remedy_for_directory(int error)
{
    switch (error) {
    case ENOENT:
        return "Check the path and that its drive is mounted, or make it with mkdir -p.";
    case ENOTDIR:
        return "Give a directory, not a file.";
    case EROFS:
        return "Mount it read-write, or choose another directory. Reading may still work.";
    case EACCES:
    case EPERM:
        return "Give this user write permission (chown or chmod), or choose another directory.";
    case ENOSPC:
    case EDQUOT:
        return "Remove some files or raise the quota. 'df -i' shows whether inodes ran out.";
    default:
        return "Choose another directory, or look for errors of its drive in dmesg.";
    }
}

bool check_directory(findings *all, scratch_file *file, bool only_saves)
{
    finding *found = findings_add(all, "directory", "directory");
    int rc = (only_saves ? scratch_open_directory : scratch_create)(all->directory, file);
    if (rc < 0) {
        finding_judge(found, SEVERITY_FAILED, remedy_for_directory(-rc));
        finding_say(found, "cannot make a file in '%s': %s", all->directory, strerror(-rc));
        return false;
    }
    if (access(file->path, F_OK) < 0) {
        finding_judge(found, SEVERITY_FAILED, "Mount it: mount -t proc proc /proc");
        finding_say(found, "/proc is not mounted");
        scratch_close(file);
        return false;
    }
    finding_say(found, "%s takes new files", all->directory);
    return true;
}

void check_file_system(findings *all, const scratch_file *file)
{
    static const char in_memory[] = "Its files take memory and do not outlast a reboot. Choose a "
                                    "directory on a drive.";
    static const char remote[] = "The network sets its speed. Keep swap files on a local drive.";
    static const struct {
        const char *prefix;
        severity level;
        const char *remedy;
    } kinds[] = {
        {"tmpfs", SEVERITY_WARNING, in_memory},
        {"ramfs", SEVERITY_WARNING, in_memory},
        {"overlay", SEVERITY_WARNING,
         "This is a container's own layer, which goes when the container does. Mount a directory "
         "of the drive into it, as with docker run -v."},
        {"fuse", SEVERITY_WARNING,
         "Every byte passes through a user-space daemon. Prefer ext4 or XFS on a local drive."},
        {"nfs", SEVERITY_NOTE, remote},
        {"cifs", SEVERITY_NOTE, remote},
        {"smb", SEVERITY_NOTE, remote},
        {"9p", SEVERITY_NOTE, remote},
        {"btrfs", SEVERITY_NOTE,
         "Compression and checksums can turn direct I/O into cached I/O. For swap files, run "
         "chattr +C on the directory, or use ext4 or XFS."},
        {"zfs", SEVERITY_NOTE,
         "Before OpenZFS 2.3, direct I/O is accepted but cached. Upgrade, or use ext4 or XFS."},
    };
    finding *found = findings_add(all, "file_system", "file system");
    mount_entry mount = {0};
    if (kernel_mount_of(file->fd, &mount))
        finding_say(found, "%s on %s, mounted at %s", mount.type, mount.source, mount.point);
    else
        finding_say(found, "not listed in /proc/self/mountinfo");
    finding_text(found, "type", mount.type);
    finding_text(found, "source", mount.source);
    finding_text(found, "mount_point", mount.point);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strncmp(mount.type, kinds[i].prefix, strlen(kinds[i].prefix)) == 0)
            finding_judge(found, kinds[i].level, kinds[i].remedy);
}

static void describe_alignment(finding *found, int fd)
{
    const ferry_direct_rules rules = ferry_direct_rules_of(fd);
    const bool known = rules.confirmed;
    finding_number(found, "memory_alignment", known ? rules.memory_alignment : UINT64_MAX);
    finding_number(found, "offset_alignment", known ? rules.offset_alignment : UINT64_MAX);
    if (known)
        finding_say(found, "available; memory aligns to %u bytes and offsets to %u",
                    rules.memory_alignment, rules.offset_alignment);
    else
        finding_say(found, "available; the kernel gives no alignment, so 4096 bytes is assumed");
}

void check_direct_io(findings *all, const scratch_file *file)
{
    finding *found = findings_add(all, "direct_io", "direct I/O");
    const ferry_engine_options options = {
        .struct_size = sizeof options, .threads = 1, .direct = FERRY_ON};
    ferry_engine *engine = NULL;
    ferry_file *opened = NULL;
    ferry_request *request = NULL;
    _Alignas(4096) static const char block[4096];

    /* Some file systems take the flag, and refuse only the transfer. */
    int rc = ferry_engine_create(&options, &engine);
    if (rc == 0)
        rc = ferry_file_open(engine, file->path, FERRY_OPEN_WRITE, &opened);
    if (rc == 0)
        rc = ferry_write(opened, block, sizeof block, 0, &request);
    if (rc == 0)
        rc = ferry_request_wait(request, FERRY_FOREVER);

    finding_bool(found, "available", rc == 0);
    if (rc == 0) {
        describe_alignment(found, file->fd);
    } else {
        finding_say(found, "%s", ferry_last_error()->reason);
        finding_judge(found, SEVERITY_WARNING,
                      rc == -EINVAL ? "Transfers go through the page cache, which costs memory "
                                      "and CPU. ext4 and XFS on a drive offer direct I/O."
                                    : "Put right the other problems here, and run doctor again.");
    }
    ferry_request_free(request);
    ferry_file_free(opened);
    ferry_engine_free(engine);
}

void check_free_space(findings *all, const scratch_file *file)
{
    finding *found = findings_add(all, "free_space", "free space");
    struct statvfs space;
    bool known = fstatvfs(file->fd, &space) == 0 && space.f_blocks;
    uint64_t free_bytes = known ? space.f_bavail * (uint64_t)space.f_frsize : UINT64_MAX;
    uint64_t total_bytes = known ? space.f_blocks * (uint64_t)space.f_frsize : UINT64_MAX;
    finding_number(found, "free_bytes", free_bytes);
    finding_number(found, "total_bytes", total_bytes);
    if (!known) {
        finding_say(found, "the file system reports no size");
        return;
    }

    const char *remedy = "Remove some files, or choose another directory. Replacing a checkpoint "
                         "needs room for the old one and the new.";
    if (free_bytes < UINT64_C(2) * ROUND_TRIP_BYTES)
        finding_say(finding_judge(found, SEVERITY_FAILED, remedy),
                    "not enough space in '%s': only ", all->directory);
    else if (free_bytes < LITTLE_SPACE)
        finding_say(finding_judge(found, SEVERITY_WARNING, remedy), "only ");
    finding_say(found, "%s of %s is free", text_of_size(free_bytes).text,
                text_of_size(total_bytes).text);
}
