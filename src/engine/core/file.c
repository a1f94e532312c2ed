#include "engine/core/file.h"

#include <unistd.h>

#include "engine/core/request.h"
#include "os/page_cache.h"

int ferry_file_require_open(const ferry_file *file)
{
    if (file->state == FERRY_FILE_INHERITED)
        return ferry_argument_error(
            -EBADF, file->path, "the file was opened for writing before fork; open it again here");
    return file->state == FERRY_FILE_OPEN
               ? 0
               : ferry_argument_error(-EBADF, file->path, "the file is closed");
}

void ferry_file_forget_failures(ferry_file *file)
{
    FERRY_LIST_EACH (link, &file->unreported)
        ferry_request_free(FERRY_OWNER(link, ferry_request, in_file));
    ferry_list_init(&file->unreported);
}

int ferry_file_cached_fd(ferry_file *file)
{
    int fd = file->cached_fd;
    if (fd != FERRY_FD_NOT_OPENED_YET)
        return fd;
    int opened = ferry_page_cache_open(file->fd, file->geometry.writes_exactly);
    if (!atomic_compare_exchange_strong(&file->cached_fd, &fd,
                                        opened < 0 ? FERRY_FD_UNAVAILABLE : opened) &&
        opened >= 0)
        close(opened);
    return file->cached_fd;
}

void ferry_file_release_descriptors(ferry_file *file)
{
    ferry_gds_close(&file->gds);
    if (file->fd >= 0)
        close(file->fd);
    if (file->cached_fd >= 0)
        close(file->cached_fd);
    file->fd = FERRY_FD_UNAVAILABLE;
    file->cached_fd = FERRY_FD_UNAVAILABLE;
    if (file->is_private)
        ferry_replacement_end(&file->replacement);
}
