#include "common/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PAGES_PER_LOOK = 16384, OWNER_ONLY = 0600 };

sigset_t block_signals(void)
{
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_BLOCK, &every, &before);
    return before;
}

/* For file systems without O_TMPFILE. */
static int create_and_unlink(const char *directory)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.tensorferry-XXXXXX", directory) >= (int)sizeof path)
        return -ENAMETOOLONG;

    const sigset_t before = block_signals();
    int fd = mkostemp(path, O_CLOEXEC);
    int result = fd < 0 || unlink(path) < 0 ? -errno : fd;
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    if (fd >= 0 && result < 0)
        close(fd);
    return result;
}

int scratch_create(const char *directory, scratch_file *file)
{
    int fd = open(directory, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, OWNER_ONLY);
    if (fd < 0)
        fd = errno == EOPNOTSUPP || errno == EISDIR ? create_and_unlink(directory) : -errno;
    if (fd < 0)
        return fd;

    /* Opening it again needs permission whatever the umask. Without modes, it has that anyway. */
    (void)fchmod(fd, OWNER_ONLY);
    file->fd = fd;
    snprintf(file->path, sizeof file->path, "/proc/self/fd/%d", fd);
    return 0;
}

int scratch_open_directory(const char *directory, scratch_file *file)
{
    file->fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (file->fd < 0)
        return -errno;
    snprintf(file->path, sizeof file->path, "/proc/self/fd/%d", file->fd);
    return 0;
}

void scratch_close(scratch_file *file)
{
    close(file->fd);
    file->fd = -1;
}

size_t scratch_read(const scratch_file *file, void *data, size_t size, uint64_t offset,
                    const char **why)
{
    size_t done = 0;
    ssize_t count = 1;
    while (done < size &&
           (count = pread(file->fd, (char *)data + done, size - done, (off_t)(offset + done))) > 0)
        done += (size_t)count;
    *why = count < 0 ? strerror(errno) : "the file ends there";
    return done;
}

static bool any_page_cached(int fd, uint64_t offset, size_t size)
{
    void *mapping = mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, (off_t)offset);
    if (mapping == MAP_FAILED)
        return false; /* What can't be mapped has no page cache. */

    unsigned char resident[PAGES_PER_LOOK] = {0};
    bool cached = mincore(mapping, size, resident) < 0;
    for (size_t page = 0; page < PAGES_PER_LOOK; page++)
        cached |= resident[page] & 1;
    munmap(mapping, size);
    return cached;
}

bool scratch_evict(const scratch_file *file, uint64_t size)
{
    /* This is only advice, and tmpfs ignores it: so look at what it did. */
    (void)posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);

    uint64_t stride = PAGES_PER_LOOK * (uint64_t)sysconf(_SC_PAGESIZE);
    for (uint64_t offset = 0; offset < size; offset += stride)
        if (any_page_cached(file->fd, offset, size - offset < stride ? size - offset : stride))
            return false;
    return true;
}
