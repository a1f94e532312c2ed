/* Huge-page memory. With it, the kernel pins one page per block instead of hundreds. */
#ifndef FERRY_MEMORY_BUFFER_H
#define FERRY_MEMORY_BUFFER_H

#include <stddef.h>

#include "base/arithmetic.h"

#define FERRY_HUGE_PAGE (2 * FERRY_MIB)

/* Zeroed memory of its own mapping, or NULL. It takes no room until touched. */
void *ferry_map_huge(size_t size);
/* All of it, or any run of its pages. */
void ferry_unmap_huge(void *data, size_t size);

#endif
