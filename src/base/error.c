#include "base/error.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { REASON_BYTES = 768 };

static _Thread_local struct {
    ferry_error error;
    char path[PATH_MAX];
    char reason[REASON_BYTES];
    char message[PATH_MAX + REASON_BYTES + 2];
} latest;

const ferry_error *ferry_last_error(void)
{
    latest.error.path = latest.path;
    latest.error.reason = latest.reason;
    latest.error.message = latest.message;
    if (latest.error.code == 0)
        latest.error.offset = FERRY_NO_OFFSET;
    return &latest.error;
}

void ferry_error_record(ferry_error_kind kind, int code, const char *path, uint64_t offset,
                        bool add_cause, const char *format, ...)
{
    /* Built aside, because the arguments may quote the previous failure. */
    char reason[REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): wrong when several files are checked */
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (add_cause) {
        char cause[128];
        size_t used = strlen(reason);
        (void)snprintf(reason + used, sizeof reason - used, ": %s",
                       strerror_r(-code, cause, sizeof cause));
    }

    size_t path_length = path ? strnlen(path, sizeof latest.path - 1) : 0;
    if (path)
        memmove(latest.path, path, path_length);
    latest.path[path_length] = '\0';
    memcpy(latest.reason, reason, strlen(reason) + 1);
    (void)snprintf(latest.message, sizeof latest.message, "%s%s%s", latest.path,
                   path_length ? ": " : "", reason);
    latest.error = (ferry_error){.code = code, .kind = kind, .offset = offset};
}

ferry_error *ferry_error_save(void)
{
    size_t path_bytes = strlen(latest.path) + 1;
    size_t reason_bytes = strlen(latest.reason) + 1;
    ferry_error *saved = malloc(sizeof *saved + path_bytes + reason_bytes);
    if (!saved)
        return NULL;
    char *text = (char *)(saved + 1);
    *saved = latest.error;
    saved->path = memcpy(text, latest.path, path_bytes);
    saved->reason = memcpy(text + path_bytes, latest.reason, reason_bytes);
    saved->message = NULL;
    return saved;
}

int ferry_error_restore(const ferry_error *saved, int code)
{
    if (!saved)
        return ferry_errno_error(code, NULL, "the request did not finish");
    return FERRY_RECORD(saved->kind, saved->code, saved->path, saved->offset, false, "%s",
                        saved->reason);
}

int ferry_sticky_error_keep(ferry_sticky_error *error, int code)
{
    if (code < 0 && !error->code)
        *error = (ferry_sticky_error){code, ferry_error_save()};
    return code;
}

int ferry_sticky_error_report(const ferry_sticky_error *error)
{
    return error->code ? ferry_error_restore(error->details, error->code) : 0;
}
