#include "support/support.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

static char scratch[32];
static int descriptors_before;

int enter_scratch(void **state)
{
    (void)state;
    (void)snprintf(scratch, sizeof scratch, "scratch-XXXXXX");
    descriptors_before = count_entries("/proc/self/fd");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

int leave_scratch(void **state)
{
    (void)state;
    if (chdir("..") < 0 || nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS) < 0)
        return -1;
    assert_int_equal(count_entries("/proc/self/fd"), descriptors_before);
    return 0;
}

void check_result(int result, int expected, const char *words, const char *file, int line)
{
    const ferry_error *error = ferry_last_error();
    if (result == expected && (!result || (error->code == result && strstr(error->message, words))))
        return;
    print_error("wanted %d \"%s\", got %d \"%s\"\n", expected, words, result,
                result ? error->message : "");
    _fail(file, line);
}

const char *const *real_backends(void)
{
    static const char *const names[] = {"uring", "aio", "threads", NULL};
    if (IS_EMULATED) /* qemu-user has neither io_uring nor Linux AIO. */
        return names + 2;
#ifdef BUILT_WITHOUT_URING
    return names + 1;
#else
    /* CI insists on io_uring; a developer's container may forbid it. */
    ferry_engine *engine = NULL;
    bool has_uring = getenv("CI") || ferry_engine_create(OPTIONS(.backend = "uring"), &engine) == 0;
    ferry_engine_free(engine);
    return names + !has_uring;
#endif
}

ferry_engine *make_engine(const ferry_engine_options *options)
{
    ferry_engine *engine;
    assert_ok(ferry_engine_create(options, &engine));
    return engine;
}

ferry_stats stats_of(ferry_engine *engine)
{
    ferry_stats stats = {.struct_size = sizeof stats};
    assert_ok(ferry_engine_get_stats(engine, &stats));
    return stats;
}

ferry_file *open_file(ferry_engine *engine, const char *path, unsigned flags)
{
    ferry_file *file;
    assert_ok(ferry_file_open(engine, path, flags, &file));
    return file;
}

void close_file(ferry_file *file)
{
    assert_ok(ferry_file_close(file));
    ferry_file_free(file);
}

int finish(ferry_request *request)
{
    int rc = ferry_request_wait(request, 60000 * MILLISECOND_NS);
    ferry_request_free(request);
    return rc;
}

int read_now(ferry_file *file, void *into, size_t size, uint64_t offset)
{
    ferry_request *request;
    int rc = ferry_read(file, into, size, offset, &request);
    return rc < 0 ? rc : finish(request);
}

int write_now(ferry_file *file, const void *source, size_t size, uint64_t offset)
{
    ferry_request *request;
    int rc = ferry_write(file, source, size, offset, &request);
    return rc < 0 ? rc : finish(request);
}

void put_cold_file(const char *path, const void *data, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    assert_true(fd >= 0);
    assert_int_equal(write(fd, data, size), size);
    assert_int_equal(fsync(fd), 0);
    assert_int_equal(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED), 0);
    close(fd);
}

void assert_file_holds(const char *path, const void *data, size_t size)
{
    char *found = random_bytes(size + 1, 0);
    int fd = open(path, O_RDONLY);
    assert_true(fd >= 0);
    assert_int_equal(read(fd, found, size + 1), size);
    close(fd);
    if (memcmp(found, data, size) != 0)
        for (size_t i = 0; i < size; i++)
            if (found[i] != ((const char *)data)[i])
                fail_msg("%s differs at offset %zu of %zu", path, i, size);
    free(found);
}

/* Version 2; then owner rw, user 1234 r, group none, mask r, others none. */
static const uint32_t access_list[] = {2,   0x60001, ~0U, 0x40002, 1234, 0x00004,
                                       ~0U, 0x40010, ~0U, 0x00020, ~0U};
static const char access_list_name[] = "system.posix_acl_access";

bool give_access_list(const char *path)
{
    if (setxattr(path, access_list_name, access_list, sizeof access_list, 0) == 0)
        return true;
    assert_int_equal(errno, EOPNOTSUPP);
    assert_null(getenv("CI"));
    return false;
}

bool has_access_list(const char *path)
{
    uint32_t found[COUNT_OF(access_list)];
    return getxattr(path, access_list_name, found, sizeof found) == sizeof found &&
           memcmp(found, access_list, sizeof found) == 0;
}

int count_entries(const char *directory)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return -1;
    int count = 0;
    for (struct dirent *entry; (entry = readdir(listing));)
        count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    closedir(listing);
    return count;
}

int start_child(bool (*run)(void *argument), void *argument)
{
    int child = fork();
    assert_true(child >= 0);
    if (child)
        return child;
    /* A failed assertion must end the child, not go on to the next test in it. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    (void)signal(SIGSEGV, SIG_DFL);
    alarm(60);
    bool passed = run(argument);
    if (!passed)
        print_error("child's last error: %s\n", ferry_last_error()->message);
    _exit(!passed);
}

void assert_child_passed(int child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}
