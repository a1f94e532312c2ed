#include "checkpoint/folder.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "checkpoint/format.h"
#include "checkpoint/quote.h"
#include "os/descriptor.h"

bool ferry_ends_with(const char *name, const char *suffix)
{
    const size_t size = strlen(name), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(name + size - suffix_size, suffix) == 0;
}

char *ferry_join_path(const char *folder, const char *name)
{
    const size_t room = strlen(folder) + strlen(name) + 2;
    char *path = malloc(room);
    if (path)
        (void)snprintf(path, room, "%s%s%s", folder,
                       !*folder || ferry_ends_with(folder, "/") ? "" : "/", name);
    return path;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static int add_name(ferry_folder *folder, const char *name)
{
    if ((folder->count & (folder->count + 1)) == 0) { /* It is full at 0, 1, 3, 7 and so on. */
        char **names =
            (char **)reallocarray((void *)folder->names, 2 * folder->count + 1, sizeof *names);
        if (!names)
            return ferry_no_memory();
        folder->names = names;
    }
    if (!(folder->names[folder->count] = ferry_join_path("", name)))
        return ferry_no_memory();
    folder->count++;
    return 0;
}

int ferry_folder_list(const char *path, ferry_folder *folder)
{
    *folder = (ferry_folder){0};
    DIR *directory = opendir(path);
    if (!directory)
        return ferry_errno_error(-errno, path, "cannot list");
    int rc = 0;
    for (const struct dirent *entry; rc == 0 && (errno = 0, entry = readdir(directory));)
        rc = entry->d_name[0] == '.' ? 0 : add_name(folder, entry->d_name);
    if (rc == 0 && errno)
        rc = ferry_errno_error(-errno, path, "cannot list");
    closedir(directory);
    if (rc < 0)
        ferry_folder_destroy(folder);
    else if (folder->count)
        qsort((void *)folder->names, folder->count, sizeof *folder->names, compare_names);
    return rc;
}

void ferry_folder_destroy(ferry_folder *folder)
{
    for (size_t i = 0; i < folder->count; i++)
        free(folder->names[i]);
    free((void *)folder->names);
    *folder = (ferry_folder){0};
}

/* Move end back over "MARKdigits", if that is what comes before it. */
static bool back_over_number(const char *name, const char **end, const char *mark)
{
    const char *digits = *end;
    while (digits > name && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    const size_t size = strlen(mark);
    if (digits == *end || (size_t)(digits - name) < size || memcmp(digits - size, mark, size) != 0)
        return false;
    *end = digits - size;
    return true;
}

/* For STEM-00001-of-00005.safetensors or .bin, 5. For any other name, 0. */
static uint64_t shards_in_set(const char *name, ferry_text *stem)
{
    if (!ferry_ends_with(name, FERRY_SAFETENSORS_SUFFIX) && !ferry_ends_with(name, ".bin"))
        return 0;
    const char *end = strrchr(name, '.');
    if (!back_over_number(name, &end, "-of-"))
        return 0;
    const uint64_t total = strtoull(end + strlen("-of-"), NULL, 10);
    if (!back_over_number(name, &end, "-"))
        return 0;
    *stem = (ferry_text){name, (size_t)(end - name)};
    return total;
}

/* Then other shards of that stem are what a save that was cut short has left. */
static bool has_own_model(ferry_text stem, char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strncmp(names[i], stem.data, stem.size) == 0 &&
            (strcmp(names[i] + stem.size, FERRY_SAFETENSORS_SUFFIX) == 0 ||
             strcmp(names[i] + stem.size, FERRY_SAFETENSORS_SUFFIX FERRY_INDEX_SUFFIX) == 0))
            return true;
    return false;
}

/* Without its index it is part of a model at best. */
static bool is_spare_shard(const char *name)
{
    const char *end = strstr(name, FERRY_SPARE_MARK);
    return end && back_over_number(name, &end, "model-") && end == name;
}

int ferry_refuse_missing_shards(const char *path, char *const *names, size_t count)
{
    ferry_text stem, other, whole_stem = {"", 0};
    uint64_t whole_total = 0; /* Of the latest set that was counted. */
    for (size_t i = 0; i < count; i++) {
        const uint64_t total = shards_in_set(names[i], &stem);
        if (!total || (total == whole_total && ferry_text_equals(stem, whole_stem)))
            continue;
        size_t found = 0;
        for (size_t j = 0; j < count; j++)
            found += shards_in_set(names[j], &other) == total && ferry_text_equals(stem, other);
        if (found < total &&
            (ferry_ends_with(names[i], ".bin") || !has_own_model(stem, names, count)))
            return ferry_format_error(path, "it holds only %zu of the %" PRIu64 " shards of %s",
                                      found, total, ferry_quote(stem).text);
        whole_stem = stem;
        whole_total = total;
    }
    return 0;
}

static int choose(const char *path, const ferry_folder *folder, char **found)
{
    /* In the order that transformers looks, and then under any other name. */
    static const char *const endings[] = {
        "model" FERRY_SAFETENSORS_SUFFIX, "model" FERRY_SAFETENSORS_SUFFIX FERRY_INDEX_SUFFIX,
        FERRY_SAFETENSORS_SUFFIX FERRY_INDEX_SUFFIX, FERRY_SAFETENSORS_SUFFIX};
    for (size_t rank = 0; rank < sizeof endings / sizeof *endings; rank++) {
        const char *ending = endings[rank];
        char *matches[2];
        size_t count = 0;
        for (size_t i = 0; i < folder->count; i++) {
            char *name = folder->names[i];
            if ((*ending == '.' ? ferry_ends_with(name, ending) : strcmp(name, ending) == 0) &&
                !is_spare_shard(name) && count++ < 2)
                matches[count - 1] = name;
        }
        if (count > 1)
            return ferry_format_error(path, "no one index or file to load: name one of [%s, %s%s]",
                                      ferry_quote(ferry_text_of(matches[0])).text,
                                      ferry_quote(ferry_text_of(matches[1])).text,
                                      count > 2 ? ", ..." : "");
        if (count) {
            const int rc = ferry_refuse_missing_shards(path, matches, 1);
            return rc < 0 || (*found = ferry_join_path(path, matches[0])) ? rc : ferry_no_memory();
        }
    }
    return ferry_system_error(-ENOENT, path, "No safetensors file or shard index in folder");
}

int ferry_find_model(const char *path, char **found)
{
    *found = NULL;
    struct stat status;
    int rc = FERRY_SYSCALL(stat(path, &status));
    if (rc < 0)
        return ferry_errno_error(rc, path, "cannot open");
    if (!S_ISDIR(status.st_mode))
        return (*found = ferry_join_path("", path)) ? 0 : ferry_no_memory();
    ferry_folder folder;
    rc = ferry_folder_list(path, &folder);
    if (rc == 0)
        rc = choose(path, &folder, found);
    ferry_folder_destroy(&folder);
    return rc;
}
