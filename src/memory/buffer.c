#include "memory/buffer.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"

/* Smaller buffers come from malloc: a process may hold only so many mappings. */
#define SMALLEST_MAPPING (128 * FERRY_KIB)

void *ferry_map_huge(size_t size)
{
    if (size > FERRY_MAX_OFFSET)
        return NULL;
    size = ferry_align_up(size, (uint64_t)getpagesize());
    size_t slack = size >= FERRY_HUGE_PAGE ? FERRY_HUGE_PAGE : 0;
    char *mapping =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    if (!slack)
        return mapping;

    size_t head = ferry_align_up((uintptr_t)mapping, FERRY_HUGE_PAGE) - (uintptr_t)mapping;
    if (head)
        munmap(mapping, head);
    munmap(mapping + head + size, slack - head);
    madvise(mapping + head, size, MADV_HUGEPAGE); /* Without them it is only slower. */
    return mapping + head;
}

void ferry_unmap_huge(void *data, size_t size)
{
    /* A hole splits the mapping, which a process that has too many is refused. */
    if (munmap(data, size) < 0)
        madvise(data, size, MADV_DONTNEED);
}

int ferry_buffer_alloc(size_t size, void **data)
{
    if (!data)
        return ferry_argument_error(-EINVAL, NULL, "data is NULL");
    if (size >= SMALLEST_MAPPING)
        *data = ferry_map_huge(size);
    else if (posix_memalign(data, (size_t)getpagesize(), size ? size : 1) != 0)
        *data = NULL;
    return *data ? 0 : ferry_errno_error(-ENOMEM, NULL, "cannot allocate %zu bytes", size);
}

void ferry_buffer_free(void *data, size_t size)
{
    if (size < SMALLEST_MAPPING)
        free(data);
    else if (data)
        ferry_unmap_huge(data, size);
}
