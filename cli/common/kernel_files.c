#include "common/kernel_files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first line that starts with label. Release with free(); NULL if there is none. */
static char *find_line(int directory, const char *path, const char *label)
{
    int fd = openat(directory, path, O_RDONLY | O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
    if (!file) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getline(&line, &capacity, file) > 0)
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(file);
    if (found)
        return line;
    free(line);
    return NULL;
}

kernel_text kernel_field(int directory, const char *path, const char *label)
{
    kernel_text field = {""};
    char *line = find_line(directory, path, label);
    if (!line)
        return field;
    const char *start = line + strlen(label);
    start += strspn(start, " \t");
    size_t length = strlen(start);
    while (length && strchr(" \t\n", start[length - 1]))
        length--;
    snprintf(field.text, sizeof field.text, "%.*s", (int)length, start);
    free(line);
    return field;
}

uint64_t kernel_number(int directory, const char *path, const char *label)
{
    kernel_text field = kernel_field(directory, path, label);
    char *end = NULL;
    uint64_t number = strtoull(field.text, &end, 10);
    return end == field.text ? UINT64_MAX : number;
}

/* mountinfo writes a space as \040. */
static void copy_unescaped(char *to, size_t size, const char *from)
{
    for (; from && *from && size > 1; size--) {
        if (from[0] == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to++ = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 4;
        } else {
            *to++ = *from++;
        }
    }
    *to = '\0';
}

bool kernel_mount_of(int fd, mount_entry *mount)
{
    enum { FIELDS_BEFORE_POINT = 4 };
    char path[48], label[sizeof(kernel_text) + 1];
    snprintf(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    snprintf(label, sizeof label, "%s ", kernel_field(AT_FDCWD, path, "mnt_id:").text);
    char *line = find_line(AT_FDCWD, "/proc/self/mountinfo", label);
    char *details = line ? strstr(line, " - ") : NULL;
    if (details) {
        details += strlen(" - ");
        copy_unescaped(mount->type, sizeof mount->type, strsep(&details, " "));
        copy_unescaped(mount->source, sizeof mount->source, strsep(&details, " "));
        char *rest = line;
        for (int i = 0; i < FIELDS_BEFORE_POINT; i++)
            strsep(&rest, " ");
        copy_unescaped(mount->point, sizeof mount->point, strsep(&rest, " "));
    }
    free(line);
    return details != NULL;
}
