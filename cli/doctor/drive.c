/* doctor: the drive, or the stack of RAID and device-mapper devices, under the directory. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/kernel_files.h"
#include "doctor/checks.h"

enum { DEEPEST_STACK = 8, DIRECTORY = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

typedef struct drive_list {
    finding *found;
    unsigned drives, nvme_drives;
    kernel_text raid_level;
} drive_list;

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static void judge_link(finding *found, int device)
{
    static const char *const files[][2] = {
        {"device/device/current_link_speed", "device/device/max_link_speed"},
        {"device/device/current_link_width", "device/device/max_link_width"}};
    uint64_t now[2], most[2];
    for (size_t i = 0; i < 2; i++) {
        now[i] = kernel_number(device, files[i][0], "");
        most[i] = kernel_number(device, files[i][1], "");
        if (now[i] == UINT64_MAX || most[i] == UINT64_MAX || !now[i])
            return;
    }
    finding_say(found, " at %s x%u", kernel_field(device, files[0][0], "").text, (unsigned)now[1]);
    if (now[0] >= most[0] && now[1] >= most[1])
        return;
    finding_say(found, " of a possible %s x%u", kernel_field(device, files[0][1], "").text,
                (unsigned)most[1]);
    finding_judge(found, SEVERITY_WARNING,
                  "A drive's PCIe link is slower than the drive. Move it to a faster slot.");
}

static void describe_drive(drive_list *seen, int device, const char *name)
{
    finding *found = seen->found;
    kernel_text model = kernel_field(device, "device/model", "");
    if (model.text[0])
        finding_say(found, " \"%s\"", model.text);
    seen->drives++;
    if (starts_with(name, "nvme")) {
        seen->nvme_drives++;
        judge_link(found, device);
    } else if (starts_with(name, "loop")) {
        finding_say(found, ", a file");
        finding_judge(found, SEVERITY_WARNING,
                      "A loop device adds a second file system. Use the one beneath it.");
    } else if (starts_with(name, "vd") || starts_with(name, "xvd")) {
        /* These claim to rotate whatever is behind them. */
        finding_say(found, ", a virtual disk");
        finding_judge(found, SEVERITY_NOTE,
                      "The host sets its speed. Use a local NVMe drive if the machine has one.");
    } else if (kernel_number(device, "queue/rotational", "") == 1) {
        finding_say(found, ", rotating");
        finding_judge(found, SEVERITY_WARNING, "An NVMe drive is tens of times as fast. Use one.");
    }
}

static void describe_layer(drive_list *seen, int device)
{
    finding *found = seen->found;
    kernel_text level = kernel_field(device, "md/level", "");
    kernel_text mapping = kernel_field(device, "dm/name", "");
    if (level.text[0]) {
        finding_say(found, ", %s", level.text);
        if (!seen->raid_level.text[0])
            seen->raid_level = level;
    } else if (mapping.text[0]) {
        finding_say(found, " \"%s\"", mapping.text);
    }

    uint64_t missing = kernel_number(device, "md/degraded", "");
    if (missing && missing != UINT64_MAX) {
        finding_say(found, ", degraded");
        finding_judge(found, SEVERITY_WARNING,
                      "Replace the array's failed drive. /proc/mdstat shows which it is.");
    }
    if (strcmp(level.text, "raid5") == 0 || strcmp(level.text, "raid6") == 0)
        finding_judge(found, SEVERITY_NOTE, "Parity slows writes. Keep swap files on raid0.");
    if (starts_with(kernel_field(device, "dm/uuid", "").text, "CRYPT-")) {
        finding_say(found, ", encrypted");
        finding_judge(found, SEVERITY_NOTE,
                      "Encryption costs CPU for every byte: see cryptsetup benchmark.");
    }
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static void describe(drive_list *seen, int parent, const char *path, unsigned depth);

static void describe_whole(drive_list *seen, int device, const char *name, unsigned depth)
{
    struct dirent **members = NULL;
    int count =
        depth < DEEPEST_STACK ? scandirat(device, "slaves", &members, is_visible, versionsort) : 0;
    if (count > 0)
        describe_layer(seen, device);
    else
        describe_drive(seen, device, name);
    for (int i = 0; i < count; i++) {
        char path[sizeof "slaves/" + NAME_MAX];
        snprintf(path, sizeof path, "slaves/%s", members[i]->d_name);
        finding_say(seen->found, i ? "; " : ", on (");
        describe(seen, device, path, depth + 1);
        free(members[i]);
    }
    if (count > 0)
        finding_say(seen->found, ")");
    free(members);
}

static void describe(drive_list *seen, int parent, const char *path, unsigned depth)
{
    int device = openat(parent, path, DIRECTORY);
    if (device < 0)
        return;
    kernel_text name = kernel_field(device, "uevent", "DEVNAME=");
    finding_say(seen->found, "%s", name.text);
    if (depth < DEEPEST_STACK && faccessat(device, "partition", F_OK, 0) == 0) {
        finding_say(seen->found, " of ");
        describe(seen, device, "..", depth + 1);
    } else {
        describe_whole(seen, device, name.text, depth);
    }
    close(device);
}

/* Btrfs gives files a device number of its own, and names the real device in the mount. */
static dev_t device_under(int fd)
{
    struct stat status;
    mount_entry mount;
    if (fstat(fd, &status) == 0 && major(status.st_dev))
        return status.st_dev;
    bool has_device = kernel_mount_of(fd, &mount) && starts_with(mount.source, "/dev/") &&
                      stat(mount.source, &status) == 0 && S_ISBLK(status.st_mode);
    return has_device ? status.st_rdev : 0;
}

void check_drive(findings *all, const scratch_file *file)
{
    drive_list seen = {.found = findings_add(all, "drive", "drive")};
    dev_t device = device_under(file->fd);
    char path[64];
    snprintf(path, sizeof path, "/sys/dev/block/%u:%u", major(device), minor(device));
    describe(&seen, AT_FDCWD, path, 0);
    if (!seen.drives)
        finding_say(seen.found, "no local drive can be seen behind this file system");
    finding_number(seen.found, "drives", seen.drives);
    finding_number(seen.found, "nvme_drives", seen.nvme_drives);
    finding_text(seen.found, "raid_level", seen.raid_level.text);
}
