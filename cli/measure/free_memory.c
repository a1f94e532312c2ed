#include "measure/free_memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNKNOWN UINT64_MAX

static uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* The number on the first line that starts with label. */
static uint64_t read_number(const char *path, const char *label)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return UNKNOWN;

    uint64_t number = UNKNOWN;
    char line[256];
    while (number == UNKNOWN && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *digits = line + strlen(label);
        char *end = NULL;
        uint64_t parsed = strtoull(digits, &end, 10);
        if (end != digits)
            number = parsed;
    }
    fclose(file);
    return number;
}

/* Every ancestor's limit applies too. This consumes group. */
static uint64_t tightest_limit(const char *mount, char *group, const char *limit_file)
{
    uint64_t limit = UNKNOWN;
    for (;;) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s%s/%s", mount, group, limit_file) < (int)sizeof path)
            limit = smaller(limit, read_number(path, ""));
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
        return UNKNOWN;

    uint64_t limit = UNKNOWN;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
            char *marker = strstr(line, versions[i].marker);
            if (!marker)
                continue;
            char *group = marker + strlen(versions[i].marker);
            limit =
                smaller(limit, tightest_limit(versions[i].mount, group, versions[i].limit_file));
        }
    }
    fclose(groups);
    return limit;
}

uint64_t free_memory_bytes(void)
{
    uint64_t available_kib = read_number("/proc/meminfo", "MemAvailable:");
    return smaller(available_kib == UNKNOWN ? UNKNOWN : available_kib * 1024,
                   control_group_limit());
}
