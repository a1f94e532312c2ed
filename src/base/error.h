/* Recording the calling thread's latest failure. Each recorder returns the code. */
#ifndef FERRY_BASE_ERROR_H
#define FERRY_BASE_ERROR_H

#include <errno.h>

#include "tensorferry.h"

/* path may be NULL. With add_cause, the text of the errno follows the reason. */
__attribute__((format(printf, 6, 7))) void ferry_error_record(ferry_error_kind kind, int code,
                                                              const char *path, uint64_t offset,
                                                              bool add_cause, const char *format,
                                                              ...);

/* A macro, so that analyzers see that a failure never evaluates to 0. */
#define FERRY_RECORD(kind, code, ...)                                                              \
    __extension__({                                                                                \
        int recorded_code = (code);                                                                \
        recorded_code = recorded_code < 0 ? recorded_code : -EIO;                                  \
        ferry_error_record(kind, recorded_code, __VA_ARGS__);                                      \
        recorded_code;                                                                             \
    })

/* A system call failed: say what was being done. */
#define ferry_errno_error(code, path, ...)                                                         \
    FERRY_RECORD(FERRY_ERROR_SYSTEM, code, path, FERRY_NO_OFFSET, true, __VA_ARGS__)
#define ferry_errno_error_at(code, path, offset, ...)                                              \
    FERRY_RECORD(FERRY_ERROR_SYSTEM, code, path, offset, true, __VA_ARGS__)
/* The system is not as needed, and the errno's own text would not explain it. */
#define ferry_system_error(code, path, ...)                                                        \
    FERRY_RECORD(FERRY_ERROR_SYSTEM, code, path, FERRY_NO_OFFSET, false, __VA_ARGS__)
/* The caller's arguments are wrong. */
#define ferry_argument_error(code, path, ...)                                                      \
    FERRY_RECORD(FERRY_ERROR_ARGUMENT, code, path, FERRY_NO_OFFSET, false, __VA_ARGS__)
/* A checkpoint is damaged, or is of another format. */
#define ferry_format_error(path, ...)                                                              \
    FERRY_RECORD(FERRY_ERROR_FORMAT, -EBADMSG, path, FERRY_NO_OFFSET, false, __VA_ARGS__)
#define ferry_checksum_error(path, offset, ...)                                                    \
    FERRY_RECORD(FERRY_ERROR_CHECKSUM, -EBADMSG, path, offset, false, __VA_ARGS__)
#define ferry_no_memory() ferry_errno_error(-ENOMEM, NULL, "cannot allocate")

/* Copy the latest failure, to carry it to another thread. Release with free(); may be NULL. */
ferry_error *ferry_error_save(void);

/* Make a saved failure this thread's latest. Without one, only its code is known. */
int ferry_error_restore(const ferry_error *saved, int code);

/* The first of any failures, kept to be reported again. It starts zeroed; free() its details. */
typedef struct ferry_sticky_error {
    int code;
    ferry_error *details;
} ferry_sticky_error;

/* Keep this thread's latest failure, if code is one and it is the first. Returns code. */
int ferry_sticky_error_keep(ferry_sticky_error *error, int code);

/* 0, or the failure, which becomes this thread's latest. */
int ferry_sticky_error_report(const ferry_sticky_error *error);

#endif
