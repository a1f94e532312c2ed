#include "os/page_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/descriptor.h"
#include "os/file_system.h"
#include "os/wait.h"

/* cachestat(2), from Linux 6.5. It has this number on every architecture that we run on. */
enum { CACHESTAT = 451 };
/* MADV_POPULATE_READ, from Linux 5.14. */
enum { POPULATE_READ = 22 };
/* A sample that misses costs a read, so a cold file is seldom sampled. */
enum { SAMPLES = 2, UNSAMPLED_AFTER_MISS = 31 };

void ferry_page_cache_init(ferry_page_cache *cache, int fd, uid_t owner)
{
    const uid_t user = geteuid();
    cache->is_owner = user == 0 || user == owner;
    struct statfs system;
    if (fstatfs(fd, &system) == 0) {
        cache->is_local = ferry_file_system_is_local(&system);
        cache->is_overlay = system.f_type == OVERLAYFS_SUPER_MAGIC;
    }
}

static bool mapped_pages_are_resident(int fd, uint64_t begin, uint64_t pages, uint64_t page_size)
{
    char *mapping = mmap(NULL, pages * page_size, PROT_READ, MAP_SHARED, fd, (off_t)begin);
    if (mapping == MAP_FAILED)
        return false;
    unsigned char flags[1024];
    bool resident = true;
    for (uint64_t page = 0; resident && page < pages; page += sizeof flags) {
        uint64_t count = ferry_min(sizeof flags, pages - page);
        resident = mincore(mapping + page * page_size, count * page_size, flags) == 0;
        for (uint64_t i = 0; resident && i < count; i++)
            resident = flags[i] & 1;
    }
    munmap(mapping, pages * page_size);
    return resident;
}

/* Asks for some pages, without waiting, and sees whether this thread is charged for a read. */
static bool samples_are_resident(int fd, uint64_t begin, uint64_t pages, uint64_t page_size)
{
    /* Not the same pages each time, since those that missed are there afterwards. */
    const uint64_t first = (uint64_t)ferry_now_ns() % pages;
    struct rusage before, after;
    bool resident = getrusage(RUSAGE_THREAD, &before) == 0;
    for (uint64_t i = 0; resident && i < ferry_min(SAMPLES, pages); i++) {
        const uint64_t page = (first + i * pages / SAMPLES) % pages;
        resident = posix_fadvise(fd, (off_t)(begin + page * page_size), (off_t)page_size,
                                 POSIX_FADV_WILLNEED) == 0 &&
                   getrusage(RUSAGE_THREAD, &after) == 0 && after.ru_inblock == before.ru_inblock;
    }
    return resident;
}

bool ferry_page_cache_holds(ferry_page_cache *cache, int fd, uint64_t begin, uint64_t end)
{
    uint64_t page_size = (uint64_t)getpagesize();
    begin = ferry_align_down(begin, page_size);
    uint64_t pages = (ferry_align_up(end, page_size) - begin) / page_size;

    uint64_t range[2] = {begin, pages * page_size};
    struct {
        uint64_t cached, others[4];
    } counts = {0};
    /* On an overlay it counts the pages of an inode that never has any. */
    if (!cache->is_overlay && syscall(CACHESTAT, fd, range, &counts, 0) == 0)
        return counts.cached >= pages;
    /* To anyone else, mincore claims that every page is there. */
    if (cache->is_owner)
        return mapped_pages_are_resident(fd, begin, pages, page_size);
    if (!cache->is_local) /* Reads over a network may be charged to nobody. */
        return false;
    if (cache->unsampled > 0) {
        cache->unsampled--;
        return false;
    }
    const bool resident = samples_are_resident(fd, begin, pages, page_size);
    if (!resident)
        cache->unsampled = UNSAMPLED_AFTER_MISS;
    return resident;
}

int ferry_page_cache_open(int fd, bool for_writing)
{
    /* No dirty page may linger beside direct writes, or be written back whole over another's. */
    const int access = for_writing ? O_RDWR | O_DSYNC : O_RDONLY;
    int cached = FERRY_SYSCALL(open(ferry_name_of_fd(fd).text, access | O_CLOEXEC));
    /* Read-ahead would pull in the cold parts of the file, which are faster read directly. */
    if (cached >= 0)
        posix_fadvise(cached, 0, 0, POSIX_FADV_RANDOM);
    return cached;
}

bool ferry_page_cache_populate(const void *start, size_t size)
{
    const size_t lead = (uintptr_t)start % (size_t)getpagesize();
    return madvise((char *)start - lead, lead + size, POPULATE_READ) == 0;
}

void ferry_page_cache_fill(int fd, uint64_t begin, uint64_t end)
{
    begin = ferry_align_down(begin, (uint64_t)getpagesize());
    void *mapping = mmap(NULL, end - begin, PROT_READ, MAP_SHARED, fd, (off_t)begin);
    if (mapping == MAP_FAILED)
        return;
    if (madvise(mapping, end - begin, MADV_HUGEPAGE) == 0)
        ferry_page_cache_populate(mapping, end - begin);
    munmap(mapping, end - begin);
}
