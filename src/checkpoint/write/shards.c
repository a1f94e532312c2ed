#include "checkpoint/write/shards.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/error.h"
#include "checkpoint/format.h"
#include "os/descriptor.h"
#include "os/permissions.h"
#include "os/temporary.h"

#define SINGLE "model.safetensors"
#define INDEX SINGLE ".index.json"
enum { LOCK_PAUSE_NS = 10000000, MOST_LOCK_PAUSES = 6000 };

/* ---- Names ---- */

typedef ferry_shard_name naming(const ferry_shards *folder, size_t shard);

static ferry_shard_name usual_name(const ferry_shards *folder, size_t shard)
{
    ferry_shard_name name;
    (void)snprintf(name.text, sizeof name.text, "model-%05zu-of-%05zu.safetensors", shard + 1,
                   folder->count);
    return name;
}

static ferry_shard_name spare_name(const ferry_shards *folder, size_t shard)
{
    ferry_shard_name name;
    (void)snprintf(name.text, sizeof name.text,
                   "model-%05zu" FERRY_SPARE_MARK "%08" PRIx32 ".safetensors", shard + 1,
                   folder->token);
    return name;
}

/* The number in a name of either form, or -1. Some published models count from 0. */
static long number_in(const char *name)
{
    char digits[10];
    int end = 0;
    if (sscanf(name, "model-%9[0-9]-of-%*[0-9].safetensors%n", digits, &end) < 1)
        return -1;
    if (!end)
        (void)sscanf(name, "model-%*[0-9]" FERRY_SPARE_MARK "%*8[0-9a-f].safetensors%n", &end);
    return end && !name[end] && strlen(digits) >= 5 ? strtol(digits, NULL, 10) : -1;
}

static const char *path_of(ferry_shards *folder, const char *name)
{
    (void)snprintf(folder->member, sizeof folder->member, "%s/%s", folder->to.path, name);
    return folder->member;
}

/* True also if that can't be told. */
static bool exists(const ferry_shards *folder, const char *name)
{
    struct stat status;
    return FERRY_SYSCALL(fstatat(folder->directory, name, &status, AT_SYMLINK_NOFOLLOW)) != -ENOENT;
}

static int sync_names(const ferry_shards *folder)
{
    return folder->to.flags & FERRY_OPEN_NOT_DURABLE
               ? 0
               : ferry_sync_directory(folder->directory, -1, folder->to.path);
}

/* ---- Before the commit ---- */

/* Make path and its parents. Returns 1 if the last was missing. */
static int make_directories(const ferry_destination *to, char *path)
{
    int made = 0;
    for (char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        const char separator = *end;
        *end = '\0';
        int rc = access(path, F_OK) == 0 ? -EEXIST : FERRY_SYSCALL(mkdir(path, 0777));
        if (rc < 0 && rc != -EEXIST)
            return ferry_errno_error(rc, path, "cannot make this folder");
        made |= rc == 0;
        if (rc == 0 && !(to->flags & FERRY_OPEN_NOT_DURABLE)) {
            const int parent = ferry_open_parent(path, path);
            rc = parent < 0 ? parent : ferry_sync_directory(parent, -1, path);
            if (parent >= 0)
                close(parent);
            if (rc < 0)
                return rc;
        }
        *end = separator;
    }
    return made;
}

int ferry_shards_open(ferry_shards *folder, const ferry_destination *to)
{
    const ferry_temporary unique = ferry_temporary_name();
    *folder = (ferry_shards){.to = *to,
                             .directory = -1,
                             .token = ferry_crc32(0, unique.text, strlen(unique.text)),
                             .shard_info.struct_size = sizeof(ferry_save_info)};
    if (strlen(to->path) + 1 + sizeof(ferry_shard_name) > sizeof folder->member)
        return ferry_errno_error(-ENAMETOOLONG, to->path, "cannot hold shards");
    (void)snprintf(folder->member, sizeof folder->member, "%s", to->path);
    int rc = make_directories(to, folder->member);
    if (rc < 0)
        return rc;
    folder->was_made = rc;
    folder->directory = FERRY_SYSCALL(open(to->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder->directory < 0)
        return ferry_errno_error(folder->directory, to->path, "shards need a folder");
    ferry_temporary_remove_leftovers(folder->directory);
    folder->can = (ferry_mount_abilities){.renames = true, .replaces = true};
    rc = ferry_mount_kind_of(folder->directory);
    if (rc == FERRY_MOUNT_OTHER)
        rc = ferry_mount_probe(folder->directory, &folder->can);
    if (ferry_is_refusal(rc))
        folder->can = (ferry_mount_abilities){0}; /* It may take only some names. */
    else if (rc < 0)
        return ferry_errno_error(rc, to->path, "cannot make files in this folder");
    if (!(to->flags & FERRY_OPEN_ATOMIC))
        return 0;
    ferry_file *trial; /* Refuses now what would be refused after all the data. */
    rc =
        ferry_file_open(to->engine, path_of(folder, INDEX), FERRY_OPEN_REPLACE | to->flags, &trial);
    ferry_file_free(trial);
    return rc;
}

int ferry_shards_add(ferry_shards *folder, ferry_destination *shard)
{
    ferry_shard_name *names = reallocarray(folder->names, folder->count + 1, sizeof *names);
    if (!names)
        return ferry_no_memory();
    folder->names = names;
    ferry_shard_name *name = &names[folder->count];
    *shard = folder->to;
    shard->info = &folder->shard_info; /* Nothing is lost with a new name, so nobody is warned. */
    if (folder->can.renames) {
        shard->flags &= ~(unsigned)FERRY_OPEN_IN_PLACE;
        /* Hidden from tools that take every *.safetensors. */
        (void)snprintf(name->text, sizeof name->text, "%s", ferry_temporary_name().text);
    } else {
        *name = spare_name(folder, folder->count);
        shard->flags = (shard->flags & FERRY_OPEN_NOT_DURABLE) | FERRY_OPEN_IN_PLACE;
    }
    folder->count++;
    shard->path = path_of(folder, name->text);
    return 0;
}

/* ---- The commit ---- */

/* Leaves the file's path in folder->member. */
static bool find_old_weights(ferry_shards *folder, struct stat *status)
{
    bool is_found = stat(path_of(folder, SINGLE), status) == 0;
    DIR *listing = is_found ? NULL : opendir(folder->to.path);
    if (!listing)
        return is_found;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
    for (const struct dirent *entry; !is_found && (entry = readdir(listing));)
        is_found =
            number_in(entry->d_name) >= 0 && stat(path_of(folder, entry->d_name), status) == 0;
    closedir(listing);
    return is_found && S_ISREG(status->st_mode);
}

/* Shards have new names, so none has an old file of its own to take them from. */
static int keep_permissions(ferry_shards *folder)
{
    struct stat old;
    if (!folder->can.renames || !find_old_weights(folder, &old))
        return 0;
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < folder->count; i++) {
        const int fd = FERRY_SYSCALL(
            openat(folder->directory, folder->names[i].text, O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
        if (fd < 0)
            return ferry_is_refusal(fd)
                       ? 0
                       : ferry_errno_error(fd, folder->to.path, "cannot open a new shard");
        rc = ferry_copy_permissions(fd, folder->member, &old);
        close(fd);
    }
    return rc;
}

static int rename_shard(ferry_shards *folder, size_t shard, const char *to)
{
    const int directory = folder->directory;
    ferry_shard_name *name = &folder->names[shard];
    int rc = FERRY_SYSCALL(renameat(directory, name->text, directory, to));
    if (ferry_is_refusal(rc))
        rc = ferry_rename_closed(directory, name->text, to, rc);
    if (rc < 0)
        return ferry_errno_error(rc, path_of(folder, to), "cannot put this shard in place");
    (void)snprintf(name->text, sizeof name->text, "%s", to);
    return 0;
}

static int remove_durably(ferry_shards *folder, const char *name)
{
    const int rc = FERRY_SYSCALL(unlinkat(folder->directory, name, 0));
    if (rc == -ENOENT)
        return 0;
    return rc < 0
               ? ferry_errno_error(rc, path_of(folder, name), "cannot remove the old model's file")
               : sync_names(folder);
}

/* The model is whole either way, and the next save tries again. */
static void remove_other_shards(const ferry_shards *folder)
{
    DIR *listing = opendir(folder->to.path);
    if (!listing)
        return;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const long number = number_in(entry->d_name);
        const bool is_new = number > 0 && (size_t)number <= folder->count &&
                            strcmp(entry->d_name, folder->names[number - 1].text) == 0;
        if (number >= 0 && !is_new)
            (void)unlinkat(folder->directory, entry->d_name, 0);
    }
    closedir(listing);
}

static bool is_unchanged(const struct stat *before, const struct stat *after)
{
    return before->st_ino == after->st_ino && before->st_size == after->st_size &&
           before->st_mtim.tv_sec == after->st_mtim.tv_sec &&
           before->st_mtim.tv_nsec == after->st_mtim.tv_nsec;
}

static int write_index(ferry_shards *folder, const ferry_items *items)
{
    const ferry_destination *to = &folder->to;
    const char *path = path_of(folder, INDEX);
    ferry_json_text json = {0};
    int rc = ferry_json_of_index(items, folder->names, &json);
    if (rc == 0 && json.size > FERRY_MAX_HEADER_BYTES)
        rc = ferry_argument_error(-EINVAL, path, "an index may have 100,000,000 bytes at most");
    struct stat before = {0}, after = {0};
    (void)fstatat(folder->directory, INDEX, &before, AT_SYMLINK_NOFOLLOW);
    ferry_file *file = NULL;
    if (rc == 0)
        rc = ferry_file_open(to->engine, path, FERRY_OPEN_REPLACE | to->flags, &file);
    if (rc == 0)
        rc = ferry_write(file, json.text, json.size, 0, NULL);
    if (rc == 0)
        rc = ferry_file_close(file);
    if (file)
        (void)ferry_file_get_save_info(file, to->info);
    ferry_file_free(file);
    free(json.text);
    /* A close can fail after its rename. */
    const int looked =
        FERRY_SYSCALL(fstatat(folder->directory, INDEX, &after, AT_SYMLINK_NOFOLLOW));
    folder->is_reachable |= rc == 0 || (looked != -ENOENT && !is_unchanged(&before, &after));
    return rc;
}

/* A rename would leave the index wrong for a moment. Without hard links, the spare names stay. */
static int take_usual_names(ferry_shards *folder, const ferry_items *items)
{
    const int directory = folder->directory;
    for (size_t i = 0; i < folder->count; i++)
        if (FERRY_SYSCALL(linkat(directory, folder->names[i].text, directory,
                                 usual_name(folder, i).text, 0)) < 0) {
            while (i-- > 0)
                (void)unlinkat(directory, usual_name(folder, i).text, 0);
            return 0;
        }
    for (size_t i = 0; i < folder->count; i++)
        folder->names[i] = usual_name(folder, i);
    int rc = sync_names(folder);
    if (rc == 0)
        rc = write_index(folder, items);
    if (rc == 0)
        remove_other_shards(folder);
    return rc;
}

static int commit_indexed(ferry_shards *folder, const ferry_items *items)
{
    naming *name_of = usual_name;
    for (size_t i = 0; i < folder->count; i++)
        if (exists(folder, usual_name(folder, i).text))
            name_of = spare_name;
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < folder->count; i++)
        if (folder->can.renames)
            rc = rename_shard(folder, i, name_of(folder, i).text);
        else if (!exists(folder, folder->names[i].text))
            rc = ferry_system_error(-ESTALE, folder->to.path, "another save removed a new shard");
    if (rc == 0)
        rc = sync_names(folder);
    if (rc == 0)
        rc = write_index(folder, items);
    if (rc == 0)
        rc = remove_durably(folder, SINGLE);
    if (rc < 0)
        return rc;
    remove_other_shards(folder);
    return name_of == spare_name && folder->can.replaces ? take_usual_names(folder, items) : 0;
}

static int commit_single(ferry_shards *folder)
{
    int rc = rename_shard(folder, 0, SINGLE);
    folder->is_reachable = rc == 0;
    if (rc == 0)
        rc = sync_names(folder);
    if (rc == 0)
        rc = remove_durably(folder, INDEX);
    if (rc == 0)
        remove_other_shards(folder);
    return rc;
}

/* Commits take turns where there are locks. One that is held for a minute is not a commit's. */
static int take_turn(const ferry_shards *folder, const ferry_feed *feed)
{
    int rc = 0;
    for (unsigned pauses = 0; rc == 0 && pauses < MOST_LOCK_PAUSES; pauses++) {
        if (FERRY_SYSCALL(flock(folder->directory, LOCK_EX | LOCK_NB)) != -EWOULDBLOCK)
            break;
        (void)ppoll(NULL, 0, &(struct timespec){.tv_nsec = LOCK_PAUSE_NS}, NULL);
        rc = ferry_feed_poll(feed, 0);
    }
    return rc;
}

int ferry_shards_commit(ferry_shards *folder, const ferry_items *items, const ferry_feed *feed)
{
    int rc = take_turn(folder, feed);
    if (rc < 0)
        return rc;
    const bool needs_no_index = folder->count == 1 && folder->can.renames &&
                                (folder->can.replaces || !exists(folder, SINGLE));
    rc = keep_permissions(folder);
    if (rc == 0)
        rc = needs_no_index ? commit_single(folder) : commit_indexed(folder, items);
    /* Before the lock goes, or another commit could take over a name that is then removed. */
    for (; !folder->is_reachable && folder->count; folder->count--)
        (void)ferry_temporary_remove(folder->directory, folder->names[folder->count - 1].text, 0);
    (void)flock(folder->directory, LOCK_UN); /* A close would leave it to any forked child. */
    return rc;
}

void ferry_shards_close(ferry_shards *folder, bool cleans_up)
{
    if (cleans_up && !folder->is_reachable) {
        for (size_t i = 0; i < folder->count; i++)
            (void)ferry_temporary_remove(folder->directory, folder->names[i].text, 0);
        if (folder->was_made)
            (void)unlinkat(AT_FDCWD, folder->to.path, AT_REMOVEDIR);
    }
    if (folder->directory >= 0)
        close(folder->directory);
    free(folder->names);
}
