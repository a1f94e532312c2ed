/* Records the library's calls into libc, and makes a chosen one fail. */
#ifndef TEST_FAILING_CALLS_H
#define TEST_FAILING_CALLS_H

#include <stdbool.h>

/* Fail the named call (NULL for any) once with error, after letting skipped of them through. */
void fail_call(const char *name, unsigned skipped, int error);

/* Stop, and return whether the call was reached. */
bool stop_failing(void);

/* Act like a file system without O_TMPFILE or fallocate. */
void use_plain_file_system(bool is_plain);

/* Record calls that make things durable or visible, as "fsync(file) renameat ...". */
void start_trace(void);
const char *stop_trace(void);

#endif
