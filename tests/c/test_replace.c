/* Atomic, durable replacement of a whole file. */
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

static ferry_engine *engine;

static int set_up(void **state)
{
    int rc = enter_scratch(state);
    engine = make_faulty_engine(NULL, 1);
    put_cold_file("file", "old", 3);
    return rc;
}

static int tear_down(void **state)
{
    use_plain_file_system(false);
    ferry_engine_free(engine);
    return leave_scratch(state);
}

static int save(const char *path, const char *text)
{
    return ferry_write_file(engine, path, text, strlen(text), 0, NULL);
}

static mode_t mode_of(const char *path)
{
    struct stat status;
    assert_int_equal(lstat(path, &status), 0);
    return status.st_mode;
}

static void every_size_is_exact_from_an_odd_address(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 1, 511, 4096, 4097, 28824000};
    char *data = random_bytes(28824001, 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_ok(ferry_write_file(engine, "file", data + 1, sizes[i], 0, VALIDATE));
        assert_file_holds("file", data + 1, sizes[i]);
    }
    assert_int_equal(count_entries("."), 1);
    free(data);
}

static void the_data_is_synced_before_the_name_and_the_name_after(void **state)
{
    (void)state;
    start_trace();
    assert_ok(save("file", "new"));
    assert_string_equal(stop_trace(), "fsync(file) renameat fsync(directory)");
    start_trace();
    assert_ok(ferry_write_file(engine, "file", "newer", 5, FERRY_OPEN_NOT_DURABLE, NULL));
    assert_string_equal(stop_trace(), "renameat");
    assert_file_holds("file", "newer", 5);
}

static void nothing_shows_until_the_close(void **state)
{
    (void)state;
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE);
    assert_ok(write_now(file, "new", 3, 0));
    assert_int_equal(count_entries("."), 1);
    ferry_file_free(file);
    assert_file_holds("file", "old", 3);
}

static void a_failed_or_cancelled_write_is_never_published(void **state)
{
    (void)state;
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE);
    device.write_error = -ENOSPC;
    assert_fails(write_now(file, "new", 3, 0), ENOSPC, "file: cannot write");
    device.write_error = 0;
    assert_fails(ferry_file_close(file), ENOSPC, "file: cannot write");
    ferry_file_free(file);

    file = open_file(engine, "file", FERRY_OPEN_REPLACE);
    device.is_stalled = true;
    ferry_request *request;
    assert_ok(ferry_write(file, "new", 3, 0, &request));
    assert_true(ferry_request_cancel(request));
    device.is_stalled = false;
    assert_fails(ferry_file_close(file), ECANCELED, "cancelled");
    ferry_request_free(request);
    ferry_file_free(file);
    assert_file_holds("file", "old", 3);
}

static void errors_at_sync_close_and_rename_keep_the_old_file(void **state)
{
    (void)state;
    const char *calls[] = {"fallocate", "ftruncate", "fsync", "close", "linkat", "renameat"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        fail_call(calls[i], 0, ENOSPC);
        assert_fails(save("file", "new"), ENOSPC, "file: cannot");
        assert_file_holds("file", "old", 3);
        assert_int_equal(count_entries("."), 1);
    }
    fail_call("ftruncate", 1, ENOSPC); /* The first only sees whether there is such a call. */
    assert_fails(save("file", "new"), ENOSPC, "file: cannot grow");
    assert_file_holds("file", "old", 3);
    fail_call("fsync", 1, EIO);
    assert_fails(save("file", "new"), EIO, "cannot sync its directory");
}

/* Which call finds the drive full depends on the file system, and on the order of the writes. */
static void a_full_drive_names_the_way_out_only_beside_an_old_file(void **state)
{
    (void)state;
    const int codes[] = {ENOSPC, EDQUOT, EIO};
    const char *paths[] = {"file", "fresh"}, *calls[] = {"fallocate", NULL, "fsync", "close"};
    for (size_t i = 0; i < COUNT_OF(codes) * COUNT_OF(paths); i++) {
        const int code = codes[i / COUNT_OF(paths)];
        const char *path = paths[i % COUNT_OF(paths)];
        for (size_t j = 0; j < COUNT_OF(calls); j++) {
            ferry_file *file = open_file(engine, path, FERRY_OPEN_REPLACE);
            device.write_error = calls[j] ? 0 : -code;
            if (calls[j])
                fail_call(calls[j], 0, code);
            (void)write_now(file, "new", 3, 0);
            assert_fails(ferry_file_close(file), code, "cannot");
            assert_int_equal(strstr(ferry_last_error()->reason, "write in place") != NULL,
                             code != EIO && path == paths[0]);
            ferry_file_free(file);
        }
    }
    assert_file_holds("file", "old", 3);
}

static void a_forbidden_call_that_a_save_can_do_without_is_no_error(void **state)
{
    (void)state;
    const int codes[] = {EPERM, EACCES, EINVAL, EOPNOTSUPP, ENOSYS};
    const char *calls[] = {"fallocate", "fchmod", "fchown", "fsync"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        for (size_t j = 0; j < COUNT_OF(codes); j++) {
            put_cold_file("file", "old", 3);
            fail_call(calls[i], strcmp(calls[i], "fsync") == 0, codes[j]); /* The directory's. */
            assert_ok(save("file", "new"));
            assert_true(stop_failing());
            assert_file_holds("file", "new", 3);
        }
    }
}

static bool die_while_writing(void *argument)
{
    (void)argument;
    return write_now(open_file(engine, "file", FERRY_OPEN_REPLACE), "lost", 4, 0) == 0;
}

static void leftovers_are_removed_and_live_rivals_are_not(void **state)
{
    (void)state;
    use_plain_file_system(true);
    for (int i = 0; i < 3; i++)
        assert_child_passed(start_child(die_while_writing, NULL));
    assert_int_equal(count_entries("."), 2);
    assert_file_holds("file", "old", 3);

    ferry_file *rival = open_file(engine, "file", FERRY_OPEN_REPLACE);
    assert_ok(write_now(rival, "slow", 4, 0));
    assert_ok(save("file", "quick"));
    assert_file_holds("file", "quick", 5);
    close_file(rival);
    assert_file_holds("file", "slow", 4);
    assert_int_equal(count_entries("."), 1);
}

static void permissions_come_from_the_old_file_or_the_umask(void **state)
{
    (void)state;
    for (int is_plain = 0; is_plain < 2; is_plain++) {
        use_plain_file_system(is_plain);
        mode_t before = umask(022);
        assert_ok(save("fresh", "new"));
        assert_int_equal(mode_of("fresh"), S_IFREG | 0644);
        chmod("fresh", 0460);
        assert_ok(save("fresh", "newer"));
        assert_int_equal(mode_of("fresh"), S_IFREG | 0460);
        umask(before);
        unlink("fresh");
    }
}

static void an_access_list_is_kept(void **state)
{
    (void)state;
    if (!give_access_list("file"))
        skip();
    assert_ok(save("file", "new"));
    assert_true(has_access_list("file"));
}

static void only_regular_files_and_symlinks_are_replaced(void **state)
{
    (void)state;
    assert_int_equal(symlink("file", "link"), 0);
    assert_ok(save("link", "new"));
    assert_true(S_ISREG(mode_of("link")));
    assert_file_holds("file", "old", 3);

    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_fails(save("fifo", "new"), EINVAL, "fifo: this is a FIFO");
    ferry_file *file = open_file(engine, "later", FERRY_OPEN_REPLACE);
    assert_int_equal(mkfifo("later", 0600), 0);
    assert_fails(ferry_file_close(file), EINVAL, "FIFO");
    ferry_file_free(file);
    assert_true(S_ISFIFO(mode_of("fifo")) && S_ISFIFO(mode_of("later")));

    assert_fails(save(".", "new"), EISDIR, "Is a directory");
    assert_fails(save("./", "new"), EISDIR, "Is a directory");
    assert_fails(save("", "new"), ENOENT, "cannot open");
    assert_fails(save("nowhere/file", "new"), ENOENT, "nowhere/file: cannot open its directory");
    assert_int_equal(count_entries("."), 4);
}

static ino_t inode_of(const char *path)
{
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_ino;
}

static int save_with(unsigned flags, const char *path, const char *text)
{
    return ferry_write_file(engine, path, text, strlen(text), flags, NULL);
}

static void in_place_keeps_the_file_and_is_exact_and_durable(void **state)
{
    (void)state;
    const ino_t before = inode_of("file");
    const size_t sizes[] = {9000001, 0, 1, 4097};
    char *data = random_bytes(9000002, 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_ok(
            ferry_write_file(engine, "file", data + 1, sizes[i], FERRY_OPEN_IN_PLACE, VALIDATE));
        assert_file_holds("file", data + 1, sizes[i]);
    }
    free(data);
    assert_int_equal(inode_of("file"), before);
    start_trace();
    assert_ok(save_with(FERRY_OPEN_IN_PLACE, "fresh", "new"));
    assert_string_equal(stop_trace(), "fsync(file) fsync(directory)");
    assert_fails(save_with(FERRY_OPEN_IN_PLACE | FERRY_OPEN_ATOMIC, "file", "new"), EINVAL,
                 "flags");
}

static void in_place_a_failure_leaves_no_new_file_and_no_gap(void **state)
{
    (void)state;
    device.write_error = -ENOSPC;
    assert_fails(save_with(FERRY_OPEN_IN_PLACE, "fresh", "new"), ENOSPC, "fresh: cannot write");
    assert_int_equal(count_entries("."), 1);
    assert_fails(ferry_write_file(engine, "file", NULL, 3, FERRY_OPEN_IN_PLACE, NULL), EINVAL,
                 "3 bytes at address");
    assert_file_holds("file", "old", 3);

    ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE | FERRY_OPEN_IN_PLACE);
    assert_fails(write_now(file, "new", 3, 0), ENOSPC, "cannot write");
    device.write_error = 0;
    assert_fails(write_now(file, "end", 3, 3), ENOSPC, "cannot write");
    ferry_file_free(file);
    assert_file_holds("file", "", 0);
}

static void a_refused_link_is_made_good_by_a_copy_unless_atomic(void **state)
{
    (void)state;
    fail_call("linkat", 0, EPERM);
    assert_fails(save_with(FERRY_OPEN_ATOMIC, "file", "new"), EPERM, "cannot be replaced atomic");
    assert_file_holds("file", "old", 3);

    ferry_save_info info = {.struct_size = sizeof info};
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_REPLACE);
    assert_ok(write_now(file, "newer", 5, 0));
    assert_ok(ferry_file_get_save_info(file, &info));
    assert_true(!info.obstacle && !info.is_in_order);
    fail_call("linkat", 0, EPERM);
    assert_ok(ferry_file_close(file));
    assert_ok(ferry_file_get_save_info(file, &info));
    assert_non_null(info.obstacle);
    ferry_file_free(file);
    assert_file_holds("file", "newer", 5);
    assert_int_equal(count_entries("."), 1);
}

static void where_only_trying_tells_no_failed_call_costs_the_old_file(void **state)
{
    (void)state;
    const char *calls[] = {"mkdirat", "renameat", "unlinkat", "openat", "ftruncate", "close"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        for (unsigned skipped = 0, was_reached = true; was_reached; skipped++) {
            ferry_directory_info info = {.struct_size = sizeof info};
            fail_call(calls[i], skipped, EIO);
            const int rc = ferry_directory_get_info(".", FERRY_DIRECTORY_TRY, &info);
            was_reached = stop_failing();
            /* A save would be written in place if this said that there is no rename. */
            assert_true(rc == 0 ? info.renames && info.replaces : rc == -EIO && was_reached);
            assert_true(was_reached || (info.writes_anywhere && info.syncs_names));
            assert_int_equal(count_entries("."), 1);
        }
    }
}

static void a_link_is_followed_when_asked_and_one_to_a_pipe_is_refused(void **state)
{
    (void)state;
    assert_int_equal(symlink("file", "link"), 0);
    assert_int_equal(symlink("./link", "outer"), 0);
    assert_ok(save_with(FERRY_OPEN_FOLLOW, "outer", "new"));
    assert_true(S_ISLNK(mode_of("outer")) && S_ISLNK(mode_of("link")));
    assert_ok(save_with(FERRY_OPEN_IN_PLACE, "link", "mine"));
    assert_file_holds("file", "new", 3);

    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_int_equal(symlink("fifo", "to_fifo"), 0);
    assert_fails(save("to_fifo", "new"), EINVAL, "to_fifo: this is a FIFO");
    assert_true(S_ISLNK(mode_of("to_fifo")));
}

static void the_longest_name_works(void **state)
{
    (void)state;
    char name[NAME_MAX + 2] = {0};
    memset(name, 'n', NAME_MAX);
    assert_ok(save(name, "new"));
    assert_file_holds(name, "new", 3);
    name[NAME_MAX] = 'n';
    assert_fails(save(name, "new"), ENAMETOOLONG, "cannot open");
}

int main(void)
{
#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(every_size_is_exact_from_an_odd_address),
        TEST(the_data_is_synced_before_the_name_and_the_name_after),
        TEST(nothing_shows_until_the_close),
        TEST(a_failed_or_cancelled_write_is_never_published),
        TEST(errors_at_sync_close_and_rename_keep_the_old_file),
        TEST(a_full_drive_names_the_way_out_only_beside_an_old_file),
        TEST(a_forbidden_call_that_a_save_can_do_without_is_no_error),
        TEST(permissions_come_from_the_old_file_or_the_umask),
        TEST(an_access_list_is_kept),
        TEST(only_regular_files_and_symlinks_are_replaced),
        TEST(in_place_keeps_the_file_and_is_exact_and_durable),
        TEST(in_place_a_failure_leaves_no_new_file_and_no_gap),
        TEST(a_refused_link_is_made_good_by_a_copy_unless_atomic),
        TEST(where_only_trying_tells_no_failed_call_costs_the_old_file),
        TEST(a_link_is_followed_when_asked_and_one_to_a_pipe_is_refused),
        TEST(the_longest_name_works),
    };
    const struct CMUnitTest fork_tests[] = {TEST(leftovers_are_removed_and_live_rivals_are_not)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return CAN_FORK ? failures + cmocka_run_group_tests(fork_tests, NULL, NULL) : failures;
}
