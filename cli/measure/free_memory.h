/* How much memory the program can take without swapping or being killed. */
#ifndef CLI_MEASURE_FREE_MEMORY_H
#define CLI_MEASURE_FREE_MEMORY_H

#include <stdint.h>

/** What the machine has available, or the control group's limit if less. UINT64_MAX if unknown. */
uint64_t free_memory_bytes(void);

#endif
