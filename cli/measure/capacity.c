#include "measure/capacity.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/arithmetic.h"
#include "common/complain.h"
#include "common/kernel_files.h"
#include "common/scratch.h"
#include "common/text.h"

typedef struct file_system {
    dev_t device;
    uint64_t free_bytes;
    bool in_memory;
} file_system;

static int probe(const char *directory, file_system *found)
{
    scratch_file file;
    int rc = scratch_create(directory, &file);
    if (rc < 0)
        return complain(STATUS_FAILED, "cannot make a file in '%s': %s", directory, strerror(-rc));

    int status = STATUS_OK;
    struct stat identity;
    struct statfs space;
    if (fstat(file.fd, &identity) < 0 || fstatfs(file.fd, &space) < 0) {
        status = complain(STATUS_FAILED, "cannot examine '%s': %s", directory, strerror(errno));
    } else {
        found->device = identity.st_dev;
        /* A file system without a size reports no blocks at all. */
        found->free_bytes = space.f_blocks ? space.f_bavail * (uint64_t)space.f_frsize : UINT64_MAX;
        found->in_memory = space.f_type == TMPFS_MAGIC || space.f_type == RAMFS_MAGIC;
    }
    scratch_close(&file);
    return status;
}

static int check_space(const workload *work, const file_system *systems, size_t directory)
{
    uint64_t needed = 0;
    for (size_t other = 0; other < work->directory_count; other++)
        if (systems[other].device == systems[directory].device)
            needed += work->processes * workload_share(work, other);

    uint64_t free_bytes = systems[directory].free_bytes;
    if (needed <= free_bytes)
        return STATUS_OK;
    return complain(STATUS_FAILED,
                    "not enough space in '%s': need %" PRIu64 " bytes (%s), and %s is free",
                    work->directories[directory], needed, text_of_size(needed).text,
                    text_of_size(free_bytes).text);
}

/* Every ancestor's limit applies too. This consumes group. */
static uint64_t tightest_limit(const char *mount, char *group, const char *limit_file)
{
    uint64_t limit = UINT64_MAX;
    for (;;) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s%s/%s", mount, group, limit_file) < (int)sizeof path)
            limit = ferry_min(limit, kernel_number(AT_FDCWD, path, ""));
        char *slash = strrchr(group, '/');
        if (!slash)
            return limit;
        *slash = '\0';
    }
}

static uint64_t control_group_limit(void)
{
    static const struct {
        const char *marker, *mount, *limit_file;
    } versions[] = {
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes"},
        {"0::", "/sys/fs/cgroup", "memory.max"},
    };
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return UINT64_MAX;

    uint64_t limit = UINT64_MAX;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
            char *marker = strstr(line, versions[i].marker);
            if (!marker)
                continue;
            char *group = marker + strlen(versions[i].marker);
            limit =
                ferry_min(limit, tightest_limit(versions[i].mount, group, versions[i].limit_file));
        }
    }
    fclose(groups);
    return limit;
}

/* What can be taken without swapping or being killed. UINT64_MAX if unknown. */
static uint64_t free_memory_bytes(void)
{
    uint64_t available_kib = kernel_number(AT_FDCWD, "/proc/meminfo", "MemAvailable:");
    return ferry_min(available_kib == UINT64_MAX ? UINT64_MAX : available_kib * 1024,
                     control_group_limit());
}

static int check_memory(const workload *work, const file_system *systems, uint64_t staging_bytes)
{
    uint64_t needed = 0;
    for (size_t directory = 0; directory < work->directory_count; directory++) {
        uint64_t data = workload_share(work, directory);
        uint64_t file = systems[directory].in_memory ? data : 0;
        needed += work->processes * (data + ferry_min(data, staging_bytes) + file);
    }

    uint64_t available = free_memory_bytes();
    if (needed <= available)
        return STATUS_OK;
    return complain(STATUS_FAILED,
                    "not enough memory: need %" PRIu64 " bytes (%s), and %s is available", needed,
                    text_of_size(needed).text, text_of_size(available).text);
}

int capacity_check(const workload *work, uint64_t staging_bytes)
{
    file_system *systems = calloc(work->directory_count, sizeof *systems);
    if (!systems)
        return complain(STATUS_FAILED, "%s", strerror(ENOMEM));

    int status = STATUS_OK;
    for (size_t i = 0; i < work->directory_count && status == STATUS_OK; i++)
        status = probe(work->directories[i], &systems[i]);
    for (size_t i = 0; i < work->directory_count && status == STATUS_OK; i++)
        status = check_space(work, systems, i);
    if (status == STATUS_OK)
        status = check_memory(work, systems, staging_bytes);
    free(systems);
    return status;
}
