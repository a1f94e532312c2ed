/* Records the library's calls into libc, and makes a chosen one fail. */
#ifndef TEST_FAILING_CALLS_H
#define TEST_FAILING_CALLS_H

#include <stdbool.h>

/* Fail the named call (NULL for any) once with error, after letting skipped of them through. */
void fail_call(const char *name, unsigned skipped, int error);

/* Run a function just before the next such call, on its thread, as if the call were slow. */
void precede_call(const char *name, void (*run)(void));

/* Stop, and return whether the call was reached. */
bool stop_failing(void);

/* The name of the latest call that was made to fail. */
const char *failed_call(void);

/* What the program has taken and not given back. */
typedef struct holdings {
    long blocks, mapped_bytes, threads, descriptors;
} holdings;
holdings held_now(void);

/* Let fsync succeed without waiting for the drive. */
void skip_syncs(bool skips);

/* Act like a file system without O_TMPFILE or fallocate. */
void use_plain_file_system(bool is_plain);

/* Record calls that make things durable or visible, as "fsync(file) renameat ...". */
void start_trace(void);
const char *stop_trace(void);

#endif
