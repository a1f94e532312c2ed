/* Opening files, and releasing them. file_finish.c waits, syncs and closes. */
#include "engine/core/file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "engine/api/supersede.h"
#include "engine/core/request.h"
#include "engine/queue/order.h"
#include "engine/queue/schedule.h"
#include "os/descriptor.h"
#include "os/mount.h"
#include "os/page_cache.h"

enum { NOT_OPENED_YET = -1, UNAVAILABLE = -2 };

static int check_flags(const char *path, unsigned flags)
{
    unsigned allowed = FERRY_OPEN_READ;
    if (flags & FERRY_OPEN_REPLACE)
        allowed = FERRY_OPEN_REPLACE | FERRY_OPEN_NOT_DURABLE | FERRY_OPEN_FOLLOW |
                  FERRY_OPEN_DISCARD |
                  (flags & FERRY_OPEN_ATOMIC ? FERRY_OPEN_ATOMIC : FERRY_OPEN_IN_PLACE);
    else if (flags & FERRY_OPEN_WRITE)
        allowed = FERRY_OPEN_WRITE | FERRY_OPEN_CREATE | FERRY_OPEN_TRUNCATE;
    return flags & ~allowed
               ? ferry_argument_error(-EINVAL, path, "open flags 0x%x make no sense", flags)
               : 0;
}

static int open_descriptor(ferry_file *file, unsigned flags, struct stat *status)
{
    if (!file->is_private) {
        int access = file->is_writable ? O_RDWR : O_RDONLY;
        file->fd = ferry_open_regular(file->path,
                                      access | (flags & FERRY_OPEN_CREATE ? O_CREAT : 0), status);
        return file->fd < 0 ? file->fd : 0;
    }
    file->fd = ferry_replacement_begin(&file->replacement, file->path, flags, ferry_supersede,
                                       file->engine);
    if (file->fd < 0)
        return file->fd;
    file->is_in_order = file->replacement.needs_order;
    return fstat(file->fd, status) < 0 ? ferry_errno_error(-errno, file->path, "cannot open") : 0;
}

static int choose_geometry(ferry_file *file, bool needs_locks, bool is_remote)
{
    const ferry_engine_options *options = &file->engine->options;
    const uint64_t share = ferry_engine_staging_share(file->engine);
    ferry_geometry *geometry = &file->geometry;
    *geometry = (ferry_geometry){.alignment = 1, .memory_alignment = 1};

    const char *obstacle = "it is turned off";
    if (needs_locks && !file->has_locks)
        obstacle = "its file system has no locks to guard partly written blocks";
    else if (options->direct != FERRY_OFF && !file->is_in_order)
        obstacle = ferry_direct_enable(file->fd,
                                       ferry_min(ferry_min(share, options->block_size), FERRY_MIB),
                                       &file->direct_rules);
    /* Direct writes are padded, which only setting the size could undo. */
    if (obstacle && options->direct == FERRY_ON && !file->is_in_order)
        return ferry_system_error(-EINVAL, file->path, "cannot use direct I/O: %s", obstacle);
    if (!obstacle) {
        /* Anything finer makes the file system or the drive rewrite a block for us, slowly. */
        geometry->alignment = ferry_max(FERRY_UNIT, file->direct_rules.offset_alignment);
        geometry->memory_alignment = file->direct_rules.memory_alignment;
        geometry->writes_exactly = is_remote;
        file->is_direct = true;
        file->prefers_cache = options->direct == FERRY_DEFAULT;
    }

    /* At least four staged blocks for each worker, so that copying overlaps the device. */
    const uint64_t unit = ferry_max(FERRY_UNIT, geometry->alignment);
    geometry->zero_copy_size = ferry_align_down(options->block_size, unit);
    geometry->staged_size =
        ferry_min(geometry->zero_copy_size, ferry_max(unit, ferry_align_down(share / 4, unit)));
    geometry->reachable = FERRY_MEMORY_HOST | FERRY_MEMORY_DEVICE;
    return 0;
}

static int set_up(ferry_file *file, unsigned flags)
{
    struct stat status = {0};
    int rc = open_descriptor(file, flags, &status);
    if (rc < 0)
        return rc;
    file->device = status.st_dev;
    file->inode = status.st_ino;
    const uid_t user = geteuid();
    file->is_owner = user == 0 || user == status.st_uid;
    const bool is_shared = file->is_writable && !file->is_private;
    /* A lock that succeeds there may still bind only this host. */
    const bool is_remote = is_shared && ferry_mount_kind_of(file->fd) != FERRY_MOUNT_LOCAL;
    file->has_locks = is_shared && !is_remote && ferry_fd_has_locks(file->fd);
    rc = choose_geometry(file, is_shared && !is_remote, is_remote);
    uint64_t size = (uint64_t)status.st_size;
    if (rc == 0 && is_remote && (flags & FERRY_OPEN_TRUNCATE))
        rc = ferry_fd_fresh_size(file->fd, file->path, &size);
    if (rc < 0)
        return rc;
    /* Last, so that a refusal above has cost nothing. */
    if ((flags & FERRY_OPEN_TRUNCATE) && size > 0)
        return ferry_fd_resize(file->fd, file->path, 0);
    file->known_size = size;
    return 0;
}

int ferry_file_open(ferry_engine *engine, const char *path, unsigned flags, ferry_file **out)
{
    if (out)
        *out = NULL;
    if (!path || !out)
        return ferry_argument_error(-EINVAL, path, "%s is NULL", path ? "file" : "path");
    int rc = check_flags(path, flags);
    return rc < 0 ? rc : ferry_file_open_unchecked(engine, path, flags, out);
}

int ferry_file_open_unchecked(ferry_engine *engine, const char *path, unsigned flags,
                              ferry_file **out)
{
    int rc = ferry_engine_resolve(&engine);
    if (rc < 0)
        return rc;

    size_t path_bytes = strlen(path) + 1;
    ferry_file *file = calloc(1, sizeof *file + path_bytes);
    if (!file)
        return ferry_no_memory();
    memcpy(file->path, path, path_bytes);
    file->engine = engine;
    file->cached_fd = NOT_OPENED_YET;
    file->is_private = flags & FERRY_OPEN_REPLACE;
    file->is_writable = flags & (FERRY_OPEN_WRITE | FERRY_OPEN_REPLACE);
    file->is_durable = !(flags & FERRY_OPEN_NOT_DURABLE);
    file->name_needs_sync = flags & FERRY_OPEN_CREATE;
    ferry_list_init(&file->claims);
    ferry_list_init(&file->unreported);
    ferry_order_reset(file);

    rc = set_up(file, flags);
    if (rc < 0) {
        ferry_file_release_descriptors(file);
        free(file);
        return rc;
    }
    engine->users++;
    pthread_mutex_lock(&engine->lock);
    file->run_queue = ferry_schedule_run_queue(engine, file->device);
    ferry_list_push_back(&engine->files, &file->membership);
    pthread_mutex_unlock(&engine->lock);
    *out = file;
    return 0;
}

int ferry_file_get_save_info(const ferry_file *file, ferry_save_info *info)
{
    if (!file || !file->is_private)
        return ferry_argument_error(-EINVAL, NULL,
                                    "the file was not opened with FERRY_OPEN_REPLACE");
    const ferry_obstacle *obstacle = file->replacement.obstacle;
    const ferry_save_info found = {.struct_size = sizeof found,
                                   .obstacle = obstacle ? obstacle->reason : NULL,
                                   .is_mount_wide = obstacle && obstacle->is_mount_wide,
                                   .is_in_order = file->is_in_order};
    return ferry_sized_export(info, &found, sizeof found, "ferry_save_info");
}

int ferry_file_require_open(const ferry_file *file)
{
    if (file->state == FERRY_FILE_INHERITED)
        return ferry_argument_error(
            -EBADF, file->path, "the file was opened for writing before fork; open it again here");
    return file->state == FERRY_FILE_OPEN
               ? 0
               : ferry_argument_error(-EBADF, file->path, "the file is closed");
}

void ferry_file_ruin(ferry_file *file, int code)
{
    if (file->ruin)
        return;
    file->ruin = code;
    file->ruin_error = ferry_error_save();
}

int ferry_file_check_ruin(const ferry_file *file)
{
    pthread_mutex_lock(&file->engine->lock);
    int rc = file->ruin ? ferry_error_restore(file->ruin_error, file->ruin) : 0;
    pthread_mutex_unlock(&file->engine->lock);
    return rc;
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
    if (fd != NOT_OPENED_YET)
        return fd;
    int opened = ferry_page_cache_open(file->fd, file->geometry.writes_exactly);
    if (!atomic_compare_exchange_strong(&file->cached_fd, &fd, opened < 0 ? UNAVAILABLE : opened) &&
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
    file->fd = UNAVAILABLE;
    file->cached_fd = UNAVAILABLE;
    if (file->is_private)
        ferry_replacement_end(&file->replacement);
}

void ferry_file_inherit(ferry_file *file)
{
    FERRY_LIST_EACH (link, &file->requests)
        ferry_request_orphan(FERRY_OWNER(link, ferry_request, in_file));
    ferry_file_forget_failures(file);
    ferry_list_init(&file->claims);
    ferry_order_reset(file);
    file->size_queries = 0;
    file->is_syncing = false;

    if (file->state == FERRY_FILE_CLOSING) {
        /* Another thread was closing its descriptors, so their numbers can't be trusted. */
        file->state = FERRY_FILE_CLOSED;
    } else if (file->state == FERRY_FILE_OPEN && file->is_writable) {
        /* Its locks would be shared with the parent's, and exclude nothing. */
        if (file->is_private)
            ferry_replacement_forget(&file->replacement);
        ferry_file_release_descriptors(file);
        file->state = FERRY_FILE_INHERITED;
    }
}

void ferry_file_free(ferry_file *file)
{
    if (!file)
        return;
    if (file->is_private)
        ferry_file_abort(file);
    else
        (void)ferry_file_close(file);
    ferry_engine *engine = file->engine;
    pthread_mutex_lock(&engine->lock);
    ferry_list_remove(&file->membership);
    pthread_mutex_unlock(&engine->lock);
    free(file->ruin_error);
    free(file);
    ferry_engine_free(engine);
}
