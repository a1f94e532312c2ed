/* Threads and processes that share a file or an engine. */
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include "engine/block/claim.h"
#include "engine/core/fork_mark.h"
#include "support/faulty_device.h"
#include "support/support.h"

enum { WRITERS = 4, RECORDS = 48 };

/* Writer number index writes every WRITERS-th record, so each edge is another's too. */
typedef struct {
    ferry_engine *engine;
    ferry_file *shared; /* NULL to open a handle of its own. */
    const char *data;
    size_t record_size, index;
} writer;

static bool write_records(void *argument)
{
    const writer *self = argument;
    ferry_file *file = self->shared;
    int rc = file ? 0 : ferry_file_open(self->engine, "file", CREATE, &file);
    for (size_t i = self->index; rc == 0 && i < RECORDS; i += WRITERS) {
        const size_t at = i * self->record_size;
        /* Half of them wait for each record, so that the end of the file keeps moving. */
        rc = self->index % 2 ? ferry_write(file, self->data + at, self->record_size, at, NULL)
                             : write_now(file, self->data + at, self->record_size, at);
    }
    if (!self->shared) {
        rc = rc < 0 ? rc : ferry_file_close(file);
        ferry_file_free(file);
    }
    return rc == 0;
}

static void *write_records_on_thread(void *argument)
{
    return write_records(argument) ? argument : NULL;
}

typedef enum { ONE_HANDLE, A_HANDLE_EACH, A_PROCESS_EACH } arrangement;

static void race_writers(ferry_engine *engine, arrangement how, size_t record_size, uint64_t seed)
{
    char *data = random_bytes(RECORDS * record_size, seed);
    ferry_file *shared = how == ONE_HANDLE ? open_file(engine, "file", CREATE) : NULL;
    writer writers[WRITERS];
    pthread_t threads[WRITERS];
    int children[WRITERS];
    for (size_t i = 0; i < WRITERS; i++) {
        writers[i] = (writer){engine, shared, data, record_size, i};
        if (how == A_PROCESS_EACH)
            children[i] = start_child(write_records, &writers[i]);
        else
            pthread_create(&threads[i], NULL, write_records_on_thread, &writers[i]);
    }
    for (size_t i = 0; i < WRITERS; i++) {
        void *passed = writers;
        if (how == A_PROCESS_EACH)
            assert_child_passed(children[i]);
        else
            pthread_join(threads[i], &passed);
        assert_non_null(passed);
    }
    if (shared)
        close_file(shared);
    assert_file_holds("file", data, RECORDS * record_size);
    free(data);
}

/* Few rounds: the shuffling device makes a missing lock show in nearly every one. */
static void adjacent_unaligned_writes_keep_each_other(void **state)
{
    (void)state;
    for (arrangement how = ONE_HANDLE; how <= (CAN_FORK ? A_PROCESS_EACH : A_HANDLE_EACH); how++) {
        ferry_engine *engines[] = {make_engine(NULL), make_faulty_engine(NULL, how)};
        for (size_t i = 0; i < 2; i++) {
            race_writers(engines[i], how, 1001, 1);  /* Extending. */
            race_writers(engines[i], how, 70001, 2); /* Overwriting, then extending. */
            unlink("file");
            ferry_engine_free(engines[i]);
        }
    }
}

static int hold_lock(uint64_t offset)
{
    int fd = open("file", O_RDWR);
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)offset, .l_len = 1};
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &lock), 0);
    return fd;
}

static void a_held_lock_delays_only_the_write_that_needs_it(void **state)
{
    (void)state;
    char *data = random_bytes(12345, 1);
    put_cold_file("file", data, 12345);
    ferry_engine *engine = make_engine(OPTIONS(.threads = 1));
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    /* A unit's own lock; the size, for the last unit; and the size, for growing. */
    const uint64_t locks[] = {4096, FERRY_SIZE_CLAIM, FERRY_SIZE_CLAIM};
    const uint64_t offsets[] = {5000, 12300, 20000};
    for (size_t i = 0; i < COUNT_OF(locks); i++) {
        int holder = hold_lock(locks[i]);
        ferry_request *delayed;
        assert_ok(ferry_write(file, "x", 1, offsets[i], &delayed));
        assert_ok(write_now(file, data + 1, 1, 1));
        assert_fails(ferry_request_wait(delayed, 20 * MILLISECOND_NS), ETIMEDOUT, "");
        if (i > 0)
            assert_true(ferry_request_cancel(delayed));
        else
            close(holder);
        assert_int_equal(finish(delayed), i > 0 ? -ECANCELED : 0);
        if (i > 0)
            close(holder);
    }
    close_file(file);
    data[5000] = 'x';
    assert_file_holds("file", data, 12345);
    ferry_engine_free(engine);
    free(data);
}

static void a_write_through_the_cache_respects_both_edges(void **state)
{
    (void)state;
    char *data = random_bytes(20000, 1);
    put_cold_file("file", data, 20000);
    ferry_engine *engine = make_engine(OPTIONS(.direct = FERRY_OFF));
    ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
    for (uint64_t unit = 0; unit <= 8192; unit += 8192) {
        int holder = hold_lock(unit);
        ferry_request *delayed;
        assert_ok(ferry_write(file, data + 1, 9000, 1, &delayed));
        assert_fails(ferry_request_wait(delayed, 20 * MILLISECOND_NS), ETIMEDOUT, "");
        close(holder);
        assert_ok(finish(delayed));
    }
    close_file(file);
    ferry_engine_free(engine);
    free(data);
}

static void a_programs_own_lock_is_an_error_and_not_a_hang(void **state)
{
    (void)state;
    ferry_engine *engine = make_engine(NULL);
    ferry_file *file = open_file(engine, "file", CREATE);
    int holder = open("file", O_RDWR);
    assert_int_equal(lockf(holder, F_LOCK, 0), 0);
    assert_fails(write_now(file, "hello", 5, 0), EBUSY, "lockf");
    close(holder);
    assert_ok(write_now(file, "hello", 5, 0));
    close_file(file);
    ferry_engine_free(engine);
}

typedef struct {
    ferry_file *file;
    const char *data;
    _Atomic unsigned submitted;
    _Atomic bool went_wrong;
} storm;

static void *submit_and_cancel_until_closed(void *argument)
{
    storm *shared = argument;
    char into[20000];
    for (uint64_t seed = shared->submitted++;; shared->submitted++) {
        const size_t at = random_below(&seed, MIB - sizeof into);
        const bool writes = random_below(&seed, 2);
        ferry_request *request;
        int rc = writes ? ferry_write(shared->file, shared->data + at, sizeof into, at, &request)
                        : ferry_read(shared->file, into, sizeof into, at, &request);
        if (rc == -EBADF)
            return NULL;
        const bool cancelled = rc == 0 && !random_below(&seed, 3) && ferry_request_cancel(request);
        rc = rc < 0 ? rc : finish(request);
        if (rc != (cancelled ? -ECANCELED : 0) ||
            (!rc && !writes && memcmp(into, shared->data + at, sizeof into) != 0))
            shared->went_wrong = true;
        if (shared->submitted % 100 == 0)
            (void)ferry_file_sync(shared->file);
        if (shared->submitted > 500)
            (void)ferry_file_close(shared->file);
    }
}

static void threads_submit_cancel_sync_and_close_at_once(void **state)
{
    (void)state;
    char *data = random_bytes(MIB, 1);
    put_cold_file("file", data, MIB);
    for (const char *const *name = real_backends(); *name; name++) {
        ferry_engine *engine = make_engine(OPTIONS(.backend = *name, .block_size = 8 * KIB));
        storm shared = {.file = open_file(engine, "file", FERRY_OPEN_WRITE), .data = data};
        pthread_t threads[6];
        for (size_t i = 0; i < COUNT_OF(threads); i++)
            pthread_create(&threads[i], NULL, submit_and_cancel_until_closed, &shared);
        for (size_t i = 0; i < COUNT_OF(threads); i++)
            pthread_join(threads[i], NULL);
        assert_false(shared.went_wrong);
        ferry_file_free(shared.file);
        ferry_engine_free(engine);
    }
    assert_file_holds("file", data, MIB);
    free(data);
}

typedef struct {
    ferry_engine *engine;
    ferry_file *reader, *replacement;
    ferry_request *unfinished;
    char *data;
} inheritance;

static bool use_inheritance(void *argument)
{
    inheritance *parents = argument;
    device.is_stalled = false;
    assert_fails(finish(parents->unfinished), ECANCELED, "forked");
    char into[100];
    assert_ok(read_now(parents->reader, into, sizeof into, 7));
    assert_memory_equal(into, parents->data + 7, sizeof into);
    assert_fails(write_now(parents->replacement, into, 1, 0), EBADF, "before fork");
    assert_fails(ferry_file_close(parents->replacement), EBADF, "before fork");
    assert_ok(ferry_write_file(parents->engine, "child's", "x", 1, 0, NULL));
    ferry_file_free(parents->reader);
    ferry_file_free(parents->replacement);
    ferry_engine_free(parents->engine);
    return true;
}

static void a_forked_child_works_and_leaves_the_parent_alone(void **state)
{
    (void)state;
    inheritance ours = {.data = random_bytes(MIB, 1)};
    char *into = random_bytes(MIB, 2);
    put_cold_file("file", ours.data, MIB);
    ours.engine = make_faulty_engine(OPTIONS(.block_size = MIB), 1);
    ours.reader = open_file(ours.engine, "file", FERRY_OPEN_READ);
    ours.replacement = open_file(ours.engine, "new", FERRY_OPEN_REPLACE);
    assert_ok(write_now(ours.replacement, "parent's", 8, 0));

    /* As on a kernel where fork can pull pages from under a direct read. */
    const bool moves_pages = atomic_exchange(&ferry_fork_moves_pages, true);
    device.is_stalled = true;
    assert_ok(ferry_read(ours.reader, into, MIB, 0, &ours.unfinished));
    await_queued(1);
    assert_child_passed(start_child(use_inheritance, &ours));
    device.is_stalled = false;
    assert_ok(finish(ours.unfinished));
    ferry_fork_moves_pages = moves_pages;
    assert_memory_equal(into, ours.data, MIB);
    assert_int_equal(stats_of(ours.engine).retries, 1);

    close_file(ours.reader);
    close_file(ours.replacement);
    assert_file_holds("new", "parent's", 8);
    assert_file_holds("child's", "x", 1);
    ferry_engine_free(ours.engine);
    free(ours.data);
    free(into);
}

static bool round_trip(void *engine)
{
    char into[5];
    return ferry_write_file(engine, "trip", "there", 5, 0, NULL) == 0 &&
           ferry_read_file(engine, "trip", into, 5, 0, NULL) == 0 && memcmp(into, "there", 5) == 0;
}

static void every_backend_survives_fork_under_load(void **state)
{
    (void)state;
    char *data = random_bytes(8 * MIB, 1), *into = random_bytes(8 * MIB, 2);
    put_cold_file("file", data, 8 * MIB);
    for (const char *const *name = real_backends(); *name; name++) {
        ferry_engine *engine = make_engine(OPTIONS(.backend = *name, .block_size = 64 * KIB));
        ferry_file *file = open_file(engine, "file", FERRY_OPEN_READ);
        memset(into, 0, 8 * MIB);
        assert_ok(ferry_read(file, into, 8 * MIB, 0, NULL));
        assert_child_passed(start_child(round_trip, engine));
        close_file(file);
        assert_true(memcmp(into, data, 8 * MIB) == 0);
        ferry_engine_free(engine);
    }
    free(data);
    free(into);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(adjacent_unaligned_writes_keep_each_other),
        SCRATCH_TEST(a_held_lock_delays_only_the_write_that_needs_it),
        SCRATCH_TEST(a_write_through_the_cache_respects_both_edges),
        SCRATCH_TEST(a_programs_own_lock_is_an_error_and_not_a_hang),
        SCRATCH_TEST(threads_submit_cancel_sync_and_close_at_once),
    };
    const struct CMUnitTest fork_tests[] = {
        SCRATCH_TEST(a_forked_child_works_and_leaves_the_parent_alone),
        SCRATCH_TEST(every_backend_survives_fork_under_load),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return CAN_FORK ? failures + cmocka_run_group_tests(fork_tests, NULL, NULL) : failures;
}
