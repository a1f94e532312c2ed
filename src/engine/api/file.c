/* Opening files. file_finish.c waits, syncs and closes. */
#include "engine/api/file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "engine/api/engine.h"
#include "engine/api/supersede.h"
#include "engine/queue/order.h"
#include "engine/queue/schedule.h"
#include "os/descriptor.h"
#include "os/mount.h"

/* Up to this size, a direct read saves little, and a second one costs as much again. */
#define SMALL_FILE (8 * FERRY_MIB)

static int check_flags(const char *path, unsigned flags)
{
    unsigned allowed = FERRY_OPEN_SHARED | FERRY_OPEN_CACHED;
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
    file->fd =
        ferry_replacement_begin(&file->replacement, file->path, flags, ferry_supersede, file);
    if (file->fd < 0)
        return file->fd;
    file->is_in_order = file->replacement.needs_order;
    file->is_superseded = flags & FERRY_OPEN_DISCARD;
    return fstat(file->fd, status) < 0 ? ferry_errno_error(-errno, file->path, "cannot open") : 0;
}

/* torchrun sets it. */
static bool has_local_peers(void)
{
    const char *ranks = secure_getenv("LOCAL_WORLD_SIZE");
    return ranks && strtol(ranks, NULL, 10) > 1;
}

static bool insists_on_direct(const ferry_file *file)
{
    return file->engine->options.direct == FERRY_ON || file->engine->options.gds == FERRY_ON;
}

static bool belongs_in_cache(const ferry_file *file, unsigned flags, uint64_t size)
{
    if (insists_on_direct(file))
        return false;
    return (flags & FERRY_OPEN_CACHED) ||
           ((flags & FERRY_OPEN_SHARED) &&
            (size <= SMALL_FILE || !file->cache.is_local || has_local_peers()));
}

static int choose_geometry(ferry_file *file, bool is_cached, bool needs_locks, bool is_remote)
{
    const ferry_engine_options *options = &file->engine->options;
    const uint64_t share = ferry_engine_staging_share(file->engine);
    ferry_geometry *geometry = &file->geometry;
    *geometry = (ferry_geometry){.alignment = 1, .memory_alignment = 1};

    const char *obstacle = "it is turned off";
    if (needs_locks && !file->has_locks)
        obstacle = "its file system has no locks to guard partly written blocks";
    else if (options->direct != FERRY_OFF && !file->is_in_order && !is_cached)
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
    ferry_page_cache_init(&file->cache, file->fd, status.st_uid);
    file->caches_small_reads =
        (flags & (FERRY_OPEN_SHARED | FERRY_OPEN_CACHED)) && !insists_on_direct(file);
    const bool is_shared = file->is_writable && !file->is_private;
    /* A lock that succeeds there may still bind only this host. */
    const bool is_remote = is_shared && ferry_mount_kind_of(file->fd) != FERRY_MOUNT_LOCAL;
    file->has_locks = is_shared && !is_remote && ferry_fd_has_locks(file->fd);
    uint64_t size = (uint64_t)status.st_size;
    rc = choose_geometry(file, belongs_in_cache(file, flags, size), is_shared && !is_remote,
                         is_remote);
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

/* The flags may be private ones. */
static int open_unchecked(ferry_engine *engine, const char *path, unsigned flags, ferry_file **out)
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
    file->cached_fd = FERRY_FD_NOT_OPENED_YET;
    file->is_private = flags & FERRY_OPEN_REPLACE;
    file->is_writable = flags & (FERRY_OPEN_WRITE | FERRY_OPEN_REPLACE);
    file->is_durable = !(flags & FERRY_OPEN_NOT_DURABLE);
    file->name_needs_sync = flags & FERRY_OPEN_CREATE;
    ferry_list_init(&file->in_emptying);
    ferry_list_init(&file->claims);
    ferry_list_init(&file->unreported);
    ferry_order_reset(file);

    rc = set_up(file, flags);
    if (rc < 0) {
        ferry_file_release_descriptors(file);
        pthread_mutex_lock(&engine->lock);
        ferry_supersede_end(file);
        pthread_mutex_unlock(&engine->lock);
        free(file);
        return rc;
    }
    engine->users++;
    pthread_mutex_lock(&engine->lock);
    file->run_queue = ferry_schedule_run_queue(engine, file->device);
    ferry_list_push_back(&engine->files, &file->membership);
    ferry_supersede_end(file);
    pthread_mutex_unlock(&engine->lock);
    *out = file;
    return 0;
}

int ferry_file_open(ferry_engine *engine, const char *path, unsigned flags, ferry_file **out)
{
    if (out)
        *out = NULL;
    if (!path || !out)
        return ferry_argument_error(-EINVAL, path, "%s is NULL", path ? "file" : "path");
    int rc = check_flags(path, flags);
    return rc < 0 ? rc : open_unchecked(engine, path, flags, out);
}

int ferry_file_open_unnamed(ferry_engine *engine, const char *directory, ferry_file **out)
{
    /* A replacement that is never published. Nothing is ever made under this name. */
    char path[PATH_MAX];
    int rc = *directory ? 0 : -ENOENT;
    if (snprintf(path, sizeof path, "%s/.tensorferry-swap", directory) >= (int)sizeof path)
        rc = -ENAMETOOLONG;
    *out = NULL;
    if (rc == 0)
        rc = open_unchecked(engine, path,
                            FERRY_OPEN_REPLACE | FERRY_OPEN_NOT_DURABLE | FERRY_OPEN_SCRATCH, out);
    if (rc == -EINVAL)
        return ferry_system_error(rc, directory, "%s", ferry_last_error()->reason);
    bool is_unfit = rc == -EOPNOTSUPP;
    if (rc == 0 && (rc = ferry_replacement_remove_name(&(*out)->replacement)) < 0) {
        is_unfit = ferry_is_refusal(rc);
        ferry_file_free(*out);
        *out = NULL;
    }
    if (is_unfit)
        return ferry_system_error(
            rc, directory,
            "cannot make a swap file on a file system that does not update "
            "files, or remove open ones; choose a directory on a local drive");
    if (rc < 0)
        return ferry_errno_error(rc, directory, "cannot make a swap file in this directory");

    ferry_file *file = *out;
    pthread_mutex_lock(&file->engine->lock); /* Keeps a fork from seeing this half done. */
    ferry_replacement unneeded = file->replacement;
    file->replacement.holder = file->replacement.target.directory = -1;
    file->path[strlen(directory)] = '\0';
    pthread_mutex_unlock(&file->engine->lock);
    ferry_replacement_forget(&unneeded); /* A close may wait for a server. */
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

void ferry_file_allow_copying(ferry_file *file)
{
    file->replacement.flags &= ~(unsigned)FERRY_OPEN_ATOMIC;
}

ferry_file_facts ferry_file_get_facts(const ferry_file *file)
{
    return (ferry_file_facts){file->path, file->fd,
                              ferry_max(FERRY_UNIT, file->geometry.alignment)};
}

int ferry_file_allocate(ferry_file *file, uint64_t offset, uint64_t size)
{
    if (offset < file->allocated)
        return ferry_fd_allocate(file->fd, offset, size);
    const int rc = ferry_fd_grow(file->fd, file->path, offset, offset, offset + size);
    if (rc == 0)
        file->known_size = file->allocated = offset + size;
    return rc;
}

int ferry_file_check_sticky_error(const ferry_file *file)
{
    pthread_mutex_lock(&file->engine->lock);
    const int rc = ferry_sticky_error_report(&file->sticky_error);
    pthread_mutex_unlock(&file->engine->lock);
    return rc;
}
