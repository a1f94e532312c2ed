#include "config/settings.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/plain_text.h"
#include "base/sized.h"
#include "config/options.h"
#include "os/descriptor.h"

#define VARIABLE "TENSORFERRY_SETTINGS"
#define FORMAT_VERSION "1"
enum { MOST_BYTES = 64 * 1024, MOST_NAMES = 32 };

typedef struct {
    const char *path;
    unsigned line;
    ferry_engine_options options;
    struct {
        const char *name;
        unsigned line;
    } seen[MOST_NAMES];
    size_t seen_count;
} reading;

static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

int ferry_settings_path(char *path, size_t size)
{
    if (!path)
        return ferry_argument_error(-EINVAL, NULL, "path is NULL");
    const char *named = variable(VARIABLE);
    const char *config = variable("XDG_CONFIG_HOME");
    const char *home = variable("HOME");
    const char *start = "", *rest = "";
    if (named) {
        start = strcasecmp(named, "none") == 0 || strcmp(named, "/dev/null") == 0 ? "" : named;
    } else if (config && config[0] == '/') { /* XDG says to ignore a relative one. */
        start = config;
        rest = "/tensorferry/settings.conf";
    } else if (home) {
        start = home;
        rest = "/.config/tensorferry/settings.conf";
    }
    if ((size_t)snprintf(path, size, "%s%s", start, rest) >= size)
        return ferry_errno_error(-ENAMETOOLONG, NULL, "cannot name the settings file");
    return 0;
}

/* text has room for MOST_BYTES + 1. */
static int read_text(const char *path, char *text)
{
    struct stat status;
    int fd = ferry_open_regular(path, O_RDONLY, &status);
    if (fd < 0)
        return fd;
    int size = 0, count;
    while ((count = FERRY_SYSCALL(read(fd, text + size, MOST_BYTES + 1 - size))) > 0)
        size += count;
    close(fd);
    if (count < 0)
        return ferry_errno_error(count, path, "cannot read");
    if (size > MOST_BYTES)
        return ferry_argument_error(-EINVAL, path, "a settings file may not be larger than 64 KiB");
    const int rc = ferry_make_plain(text, (size_t)size);
    return rc < 0 ? ferry_errno_error(rc, path, "cannot decode") : 0;
}

static char *trimmed(char *text)
{
    text += strspn(text, " ");
    for (size_t length = strlen(text); length && text[length - 1] == ' ';)
        text[--length] = '\0';
    return text;
}

static char *unquoted(char *text)
{
    size_t length = strlen(text);
    if (length < 2 || !strchr("\"'", text[0]) || text[length - 1] != text[0])
        return text;
    text[length - 1] = '\0';
    return text + 1;
}

/* "Block-Size" is block_size. Not tolower(), which depends on the locale. */
static char *normalized(char *name)
{
    for (char *letter = name; *letter; letter++)
        if (*letter == '-')
            *letter = '_';
        else if (*letter >= 'A' && *letter <= 'Z')
            *letter += 'a' - 'A';
    return name;
}

static int apply(reading *file, const char *name, const char *value)
{
    if (strcmp(name, "version") == 0) {
        if (strcmp(value, FORMAT_VERSION) == 0)
            return 0;
        return ferry_argument_error(-EINVAL, file->path,
                                    "line %u: this release reads version " FORMAT_VERSION
                                    ", not '%.80s'",
                                    file->line, value);
    }
    if (ferry_engine_options_set(&file->options, name, value) == 0)
        return 0;
    char reason[256];
    (void)snprintf(reason, sizeof reason, "%s", ferry_last_error()->reason);
    return ferry_argument_error(-EINVAL, file->path, "line %u: %s", file->line, reason);
}

static int read_line(reading *file, char *line)
{
    line[strcspn(line, "#")] = '\0';
    line = trimmed(line);
    if (!*line)
        return 0;
    char *equals = strchr(line, '=');
    if (!equals)
        return ferry_argument_error(
            -EINVAL, file->path, "line %u: expected 'name = value', not '%.80s'", file->line, line);
    *equals = '\0';
    const char *name = normalized(trimmed(line));

    for (size_t i = 0; i < file->seen_count; i++)
        if (strcmp(name, file->seen[i].name) == 0)
            return ferry_argument_error(-EINVAL, file->path,
                                        "line %u: %s is already set on line %u", file->line, name,
                                        file->seen[i].line);
    if (file->seen_count < MOST_NAMES) {
        file->seen[file->seen_count].name = name;
        file->seen[file->seen_count++].line = file->line;
    }
    return apply(file, name, unquoted(trimmed(equals + 1)));
}

int ferry_settings_read(const char *path, ferry_engine_options *options)
{
    if (!path || !options)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL", path ? "options" : "path");
    reading file = {.path = path};
    int rc =
        ferry_sized_import(&file.options, sizeof file.options, options, "ferry_engine_options");
    if (rc < 0)
        return rc;
    char *text = malloc(MOST_BYTES + 1);
    if (!text)
        return ferry_no_memory();

    rc = read_text(path, text);
    for (char *rest = text; rc >= 0 && rest;) {
        file.line++;
        rc = read_line(&file, strsep(&rest, "\n"));
    }
    free(text);
    if (rc < 0)
        return rc;
    return ferry_sized_export(options, &file.options, sizeof file.options, "ferry_engine_options");
}

int ferry_settings_of_default_engine(ferry_engine_options *options)
{
    *options = (ferry_engine_options){.struct_size = sizeof *options};
    char path[PATH_MAX];
    int rc = ferry_settings_path(path, sizeof path);
    if (rc < 0)
        return rc;
    /* A file that was asked for by name must be there. A home that is not ours holds none. */
    struct stat status;
    if (*path && stat(path, &status) == 0)
        rc = ferry_settings_read(path, options);
    else if (*path && variable(VARIABLE))
        rc = ferry_errno_error(-errno, path, "cannot read the file that " VARIABLE " names");
    return rc < 0 ? rc : ferry_options_from_environment(options);
}
