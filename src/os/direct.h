/* Finding out whether, and at what alignment, a file takes direct I/O. */
#ifndef FERRY_OS_DIRECT_H
#define FERRY_OS_DIRECT_H

#include <stdbool.h>
#include <stdint.h>

typedef struct ferry_direct_rules {
    uint32_t memory_alignment;
    uint32_t offset_alignment;
    /* If not, the figures are a guess, and the first transfer may still be refused. */
    bool confirmed;
} ferry_direct_rules;

ferry_direct_rules ferry_direct_rules_of(int fd);

/* Turn direct I/O on for fd. Returns NULL, or why the file can't have it. */
const char *ferry_direct_enable(int fd, uint64_t largest_alignment, ferry_direct_rules *rules);

/* Returns whether it is off now. */
bool ferry_direct_disable(int fd);

#endif
