#include "os/page_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/descriptor.h"

/* cachestat(2), from Linux 6.5. It has this number on every architecture that we run on. */
enum { CACHESTAT = 451 };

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

bool ferry_page_cache_holds(int fd, bool is_owner, uint64_t begin, uint64_t end)
{
    uint64_t page_size = (uint64_t)getpagesize();
    begin = ferry_align_down(begin, page_size);
    uint64_t pages = (ferry_align_up(end, page_size) - begin) / page_size;

    uint64_t range[2] = {begin, pages * page_size};
    struct {
        uint64_t cached, others[4];
    } counts = {0};
    if (syscall(CACHESTAT, fd, range, &counts, 0) == 0)
        return counts.cached >= pages;
    /* To anyone else, mincore claims that every page is there. */
    return is_owner && mapped_pages_are_resident(fd, begin, pages, page_size);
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
