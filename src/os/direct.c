#include "os/direct.h"

#include <fcntl.h>
#include <stddef.h>
#include <sys/stat.h>

#include "base/arithmetic.h"
#include "os/file_system.h"

/* The part of struct statx that we read, so that headers from before Linux 6.1 will do. */
typedef struct {
    uint32_t mask;
    uint32_t before[37];
    uint32_t memory_alignment;
    uint32_t offset_alignment;
    uint64_t after[12];
} statx_alignments;
_Static_assert(sizeof(statx_alignments) == 256, "must match the kernel's struct statx");
enum { WANT_ALIGNMENTS = 0x2000 };

static bool is_power_of_two(uint32_t value)
{
    return value && !(value & (value - 1));
}

ferry_direct_rules ferry_direct_rules_of(int fd)
{
    statx_alignments found = {0};
    if (statx(fd, "", AT_EMPTY_PATH, WANT_ALIGNMENTS, (struct statx *)&found) == 0 &&
        (found.mask & WANT_ALIGNMENTS))
        return (ferry_direct_rules){found.memory_alignment, found.offset_alignment, true};
    return (ferry_direct_rules){FERRY_UNIT, FERRY_UNIT, false};
}

const char *ferry_direct_enable(int fd, uint64_t largest_alignment, ferry_direct_rules *rules)
{
    *rules = ferry_direct_rules_of(fd);
    if (!rules->confirmed && ferry_fd_is_in_memory(fd))
        return "its file system lives in memory";

    if (!is_power_of_two(rules->memory_alignment) || !is_power_of_two(rules->offset_alignment))
        return "its file system does not offer it for this file";
    if (rules->memory_alignment > FERRY_UNIT || rules->offset_alignment > largest_alignment)
        return "it needs a larger alignment than block_size and staging_bytes allow";
    return fcntl(fd, F_SETFL, O_DIRECT) < 0 ? "its file system does not support it" : NULL;
}

bool ferry_direct_disable(int fd)
{
    return fcntl(fd, F_SETFL, 0) == 0;
}
