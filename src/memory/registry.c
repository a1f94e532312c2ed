#include "memory/registry.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "base/error.h"
#include "gpu/cuda.h"
#include "gpu/gds.h"

typedef struct {
    const char *base;
    uint64_t size;
    ferry_allocation allocation;
    bool is_pinned;
} range;

/* Writers first: workers hold it for reading almost without pause. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static void *ranges;

/* Ranges in the tree never overlap, so this orders them, and finds one that a key touches. */
static int by_overlap(const void *left, const void *right)
{
    const range *a = left, *b = right;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->size) -
           ((uintptr_t)a->base + a->size <= (uintptr_t)b->base);
}

static range *touching(const char *data, uint64_t size)
{
    range *const *node = tfind(&(range){.base = data, .size = size}, &ranges, by_overlap);
    return node ? *node : NULL;
}

static bool holds(const range *found, const char *data, uint64_t size)
{
    return (uintptr_t)found->base <= (uintptr_t)data &&
           (uintptr_t)data + size <= (uintptr_t)found->base + found->size;
}

static int add(range *entry)
{
    const range *other = touching(entry->base, entry->size);
    if (other)
        return ferry_argument_error(-EEXIST, NULL, "the range overlaps the one registered at %p%s",
                                    (const void *)other->base,
                                    other->allocation.id == entry->allocation.id
                                        ? ""
                                        : ", whose memory was freed before it was released");
    if (!tsearch(entry, &ranges, by_overlap))
        return ferry_no_memory();
    entry->is_pinned = !entry->allocation.is_managed &&
                       ferry_gds_pin(entry->allocation.gpu, entry->base, entry->size);
    return 0;
}

int ferry_gpu_register(const void *data, size_t size)
{
    if (!size)
        return ferry_argument_error(-EINVAL, NULL, "an empty range can't be registered");
    range *entry = malloc(sizeof *entry);
    if (!entry)
        return ferry_no_memory();
    *entry = (range){.base = data, .size = size};
    int rc = ferry_cuda_locate(data, size, &entry->allocation);
    if (rc == 0) {
        pthread_rwlock_wrlock(&lock);
        rc = add(entry);
        pthread_rwlock_unlock(&lock);
    }
    if (rc < 0)
        free(entry);
    return rc; /* NOLINT(clang-analyzer-unix.Malloc): the tree has it */
}

int ferry_gpu_release(const void *data)
{
    int rc = ferry_cuda_load();
    if (rc < 0)
        return rc;
    pthread_rwlock_wrlock(&lock);
    range *found = touching(data, 1);
    if (found && found->base == data) {
        rc = found->is_pinned ? ferry_gds_unpin(found->allocation.gpu, data) : 0;
        tdelete(found, &ranges, by_overlap);
        free(found);
    } else {
        rc = ferry_argument_error(-ENOENT, NULL, "no registration starts at %p", data);
    }
    pthread_rwlock_unlock(&lock);
    return rc;
}

int ferry_registry_check(const char *data, uint64_t size, uint64_t allocation_id)
{
    int rc = 0;
    pthread_rwlock_rdlock(&lock);
    const range *found = touching(data, size);
    if (found && found->allocation.id != allocation_id)
        rc = ferry_system_error(-ESTALE, NULL,
                                "the GPU memory registered at %p was freed before it was released",
                                (const void *)found->base);
    else if (found && !holds(found, data, size))
        rc = ferry_system_error(-ERANGE, NULL,
                                "the GPU memory lies partly outside its registration at %p",
                                (const void *)found->base);
    pthread_rwlock_unlock(&lock);
    return rc;
}

const char *ferry_registry_hold(const char *data, uint64_t size)
{
    pthread_rwlock_rdlock(&lock);
    const range *found = touching(data, size);
    return found && found->is_pinned && holds(found, data, size) ? found->base : data;
}

void ferry_registry_let_go(void)
{
    pthread_rwlock_unlock(&lock);
}
