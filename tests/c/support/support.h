/* What every test needs: a scratch directory, seeded data, and files to compare with. */
#ifndef TEST_SUPPORT_H
#define TEST_SUPPORT_H

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/arithmetic.h"
#include "support/random.h"
#include "tensorferry.h"

#define KIB FERRY_KIB
#define MIB FERRY_MIB
#define MILLISECOND_NS ((int64_t)1000000)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Each test runs inside an empty directory of its own, and must leave no descriptor open. */
int enter_scratch(void **state);
int leave_scratch(void **state);
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, enter_scratch, leave_scratch)

#define assert_ok(call) check_result(call, 0, "", __FILE__, __LINE__)
/* The call fails with this errno, and a message that holds these words. */
#define assert_fails(call, error, words) check_result(call, -(error), words, __FILE__, __LINE__)
void check_result(int result, int expected, const char *words, const char *file, int line);

#define OPTIONS(...)                                                                               \
    (&(ferry_engine_options){.struct_size = sizeof(ferry_engine_options), __VA_ARGS__})
#define VALIDATE                                                                                   \
    (&(ferry_transfer_options){.struct_size = sizeof(ferry_transfer_options), .validate = FERRY_ON})

/* The backends that must work here, ending with NULL. */
const char *const *real_backends(void);

ferry_engine *make_engine(const ferry_engine_options *options);
ferry_stats stats_of(ferry_engine *engine);
ferry_file *open_file(ferry_engine *engine, const char *path, unsigned flags);
#define CREATE (FERRY_OPEN_WRITE | FERRY_OPEN_CREATE)
void close_file(ferry_file *file);

/* Wait for a request, free it, and return its outcome. */
int finish(ferry_request *request);
int read_now(ferry_file *file, void *into, size_t size, uint64_t offset);
int write_now(ferry_file *file, const void *source, size_t size, uint64_t offset);

/* Written by plain calls, and then dropped from the page cache. */
void put_cold_file(const char *path, const void *data, size_t size);
void assert_file_holds(const char *path, const void *data, size_t size);
/* One particular POSIX ACL. Giving it fails, outside CI, where the file system has none. */
bool give_access_list(const char *path);
bool has_access_list(const char *path);
int count_entries(const char *directory);

#ifndef IS_EMULATED
#define IS_EMULATED 0 /* 1 under qemu-user. */
#endif

/*
 * A sanitizer's or emulator's own locks and thread table do not survive a fork beside running
 * threads, so only the plain builds start threads in a child.
 */
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__) || IS_EMULATED
#define IS_SLOW 1
#else
#define IS_SLOW 0
#endif
#define CAN_FORK (!IS_SLOW)

/* Run a function in a forked child. It passes by returning true. */
int start_child(bool (*run)(void *argument), void *argument);
void assert_child_passed(int child);

#endif
