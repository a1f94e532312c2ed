#include "tune/own_file.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tensorferry.h>

#include "base/plain_text.h"
#include "common/complain.h"
#include "common/scratch.h"

enum { HEAD_BYTES = 1024, ANYONE = 0777 };

static int cannot_write(const own_file *file, const char *reason)
{
    return complain(STATUS_FAILED, "cannot write '%s': %s", file->path, reason);
}

/* NULL if this program made the file. One that only quotes the mark is someone else's. */
static const char *objection_to(const own_file *file)
{
    char head[HEAD_BYTES + 1];
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = fd < 0 ? -1 : read(fd, head, HEAD_BYTES);
    const int error = errno;
    if (fd >= 0)
        close(fd);
    const int rc = size < 0 ? -error : ferry_make_plain(head, (size_t)size);
    if (rc < 0)
        return strerror(-rc);
    return fnmatch(file->opening, head + strspn(head, " \n"), 0) == 0
               ? NULL
               : "it exists, and this command did not make it; move it away, or use another name";
}

/* Finds the name to write under. */
static int find_target(const own_file *file, char target[PATH_MAX])
{
    struct stat status;
    if (lstat(file->path, &status) < 0) {
        if (errno != ENOENT || !*file->path)
            return cannot_write(file, strerror(errno));
        if (file->path[strlen(file->path) - 1] == '/')
            return cannot_write(file, "it names a directory");
        snprintf(target, PATH_MAX, "%s", file->path);
        return STATUS_OK;
    }
    if (stat(file->path, &status) < 0 || !S_ISREG(status.st_mode))
        return cannot_write(file, S_ISDIR(status.st_mode)
                                      ? "it is a directory"
                                      : "it is no regular file, and this command did not make it");
    const char *objection = objection_to(file);
    if (objection)
        return cannot_write(file, objection);
    return realpath(file->path, target) ? STATUS_OK : cannot_write(file, strerror(errno));
}

int own_file_check(const own_file *file)
{
    char target[PATH_MAX];
    int status = find_target(file, target);
    if (status != STATUS_OK)
        return status;

    char *directory = dirname(target);
    while (file->makes_directories && access(directory, F_OK) < 0 && errno == ENOENT &&
           strcmp(directory, ".") != 0)
        directory = dirname(directory);
    scratch_file trial;
    int rc = scratch_create(directory, &trial);
    if (rc < 0)
        return cannot_write(file, strerror(-rc));
    scratch_close(&trial);
    return STATUS_OK;
}

/* A failure shows when the file is written. */
static void make_directories_above(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(path, ANYONE);
        *slash = '/';
    }
}

int own_file_write(const own_file *file, const char *data, size_t size)
{
    char target[PATH_MAX];
    int status = find_target(file, target);
    if (status != STATUS_OK)
        return status;
    if (file->makes_directories)
        make_directories_above(target);

    /* Not the default engine: the settings that it would read may be what is being replaced. */
    const ferry_engine_options options = {
        .struct_size = sizeof options, .threads = 1, .direct = FERRY_OFF};
    ferry_engine *engine = NULL;
    if (ferry_engine_create(&options, &engine) < 0 ||
        ferry_write_file(engine, target, data, size, 0, NULL) < 0)
        status = cannot_write(file, ferry_last_error()->reason);
    ferry_engine_free(engine);
    return status;
}
