/* Many threads use and close one object at once. ThreadSanitizer and the results are the check. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support/support.h"

enum { THREADS = 8, ROUNDS = 40, RECORD = 5003 };

typedef struct arena {
    ferry_engine *engine;
    ferry_file *file;
    ferry_writer *writer;
    ferry_store *store;
    ferry_request *requests[ROUNDS];
    char *data;
    _Atomic unsigned next_player, moves, callbacks_owed, faults;
    _Atomic size_t records_taken;
} arena;

static void expect(arena *shared, bool is_right)
{
    if (!is_right)
        print_error("a thread met: %s\n", ferry_last_error()->message);
    shared->faults += !is_right;
}

/* True from halfway on. */
static bool is_time_to_close(arena *shared)
{
    return ++shared->moves > THREADS * ROUNDS / 2;
}

static void race(arena *shared, void *(*play)(void *))
{
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, play, shared), 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(shared->faults, 0);
}

static void on_every_backend(void (*run)(arena *))
{
    for (const char *const *name = real_backends(); *name; name++) {
        arena shared = {.engine = make_engine(OPTIONS(.backend = *name, .block_size = 8 * KIB)),
                        .data = random_bytes(THREADS * ROUNDS * RECORD, 1)};
        run(&shared);
        ferry_engine_free(shared.engine);
        assert_int_equal(shared.callbacks_owed, 0);
        free(shared.data);
    }
}

static void count_callback(void *shared)
{
    ((arena *)shared)->callbacks_owed--;
}

static void *share_requests(void *argument)
{
    arena *shared = argument;
    uint64_t seed = shared->next_player++;
    for (size_t i = 0; i < ROUNDS; i++) {
        ferry_request *request = shared->requests[random_below(&seed, ROUNDS)];
        shared->callbacks_owed++;
        if (ferry_request_on_done(request, count_callback, shared) < 0)
            shared->callbacks_owed--;
        const bool is_cancelled = random_below(&seed, 4) == 0 && ferry_request_cancel(request);
        if (is_time_to_close(shared) && seed % 2)
            ferry_file_abort(shared->file);
        const int rc = ferry_request_wait(request, random_below(&seed, 2) ? 1000 : FERRY_FOREVER);
        expect(shared, rc == -ETIMEDOUT || rc == -ECANCELED || (rc == 0 && !is_cancelled));
    }
    return NULL;
}

static void run_shared_requests(arena *shared)
{
    shared->file = open_file(shared->engine, "file", CREATE);
    for (size_t i = 0; i < ROUNDS; i++)
        assert_ok(ferry_write(shared->file, shared->data, 8 * RECORD, i, &shared->requests[i]));
    race(shared, share_requests);
    ferry_file_free(shared->file);
    for (size_t i = 0; i < ROUNDS; i++)
        ferry_request_free(shared->requests[i]);
}

static void *append_until_closed(void *argument)
{
    arena *shared = argument;
    const unsigned player = shared->next_player++;
    for (int rc = 0; rc == 0;) {
        const ferry_segment record = {shared->data, RECORD, 0, NULL};
        rc = player % 3 ? ferry_writer_write(shared->writer, record.data, RECORD)
                        : ferry_writer_submit(shared->writer, &record, NULL);
        shared->records_taken += rc == 0;
        expect(shared, rc == 0 || rc == -EBADF);
        if (is_time_to_close(shared))
            expect(shared, ferry_writer_close(shared->writer) == 0);
    }
    return NULL;
}

static void run_writer(arena *shared)
{
    const ferry_writer_options options = {sizeof options, 16 * KIB, 2, FERRY_OPEN_NOT_DURABLE};
    assert_ok(ferry_writer_open(shared->engine, "file", &options, &shared->writer));
    race(shared, append_until_closed);
    ferry_writer_free(shared->writer);
    for (size_t i = 1; i < shared->records_taken; i++)
        memcpy(shared->data + i * RECORD, shared->data, RECORD);
    assert_file_holds("file", shared->data, shared->records_taken * RECORD);
}

static void *swap_until_closed(void *argument)
{
    arena *shared = argument;
    uint64_t seed = shared->next_player++;
    char found[RECORD];
    for (int rc = 0; rc != -EBADF;) {
        const uint64_t key = random_below(&seed, 3), choice = random_below(&seed, 8);
        char *value = shared->data + key;
        ferry_request *request = NULL;
        if (choice == 0)
            rc = ferry_store_delete(shared->store, &key, sizeof key);
        else if (choice < 4)
            rc = ferry_store_put(shared->store, &key, sizeof key,
                                 &(ferry_segment){value, RECORD, 0, NULL}, NULL);
        else
            rc = ferry_store_get(shared->store, &key, sizeof key,
                                 &(ferry_segment){found, RECORD, 0, NULL}, &request);
        expect(shared, rc == 0 || rc == -ENOENT || rc == -EBADF);
        const bool is_cancelled = request && choice == 4 && ferry_request_cancel(request);
        if (is_time_to_close(shared))
            expect(shared, ferry_store_close(shared->store) == 0);
        if (request)
            expect(shared, is_cancelled ? finish(request) == -ECANCELED
                                        : finish(request) == 0 && !memcmp(found, value, RECORD));
    }
    return NULL;
}

static void run_store(arena *shared)
{
    assert_ok(ferry_store_create(shared->engine, (const char *[]){"."}, 1, NULL, &shared->store));
    race(shared, swap_until_closed);
    ferry_store_free(shared->store);
}

static void *replace_and_read(void *argument)
{
    arena *shared = argument;
    const unsigned player = shared->next_player++;
    char own[RECORD], found[RECORD];
    memset(own, (int)player, RECORD);
    for (size_t i = 0; i < ROUNDS / 4; i++)
        expect(shared, ferry_write_file(shared->engine, "file", own, RECORD, FERRY_OPEN_NOT_DURABLE,
                                        NULL) == 0 &&
                           ferry_read_file(shared->engine, "file", found, RECORD, 0, NULL) == 0 &&
                           memcmp(found, found + 1, RECORD - 1) == 0);
    return NULL;
}

static void run_replacements(arena *shared)
{
    race(shared, replace_and_read);
    assert_int_equal(count_entries("."), 1);
}

static void requests_are_awaited_cancelled_and_aborted_at_once(void **state)
{
    (void)state;
    on_every_backend(run_shared_requests);
}

static void a_writer_keeps_every_record_that_it_took_before_closing(void **state)
{
    (void)state;
    on_every_backend(run_writer);
}

static void a_store_is_closed_under_puts_gets_and_deletes(void **state)
{
    (void)state;
    on_every_backend(run_store);
}

static void rivals_replace_one_path_and_readers_see_whole_files(void **state)
{
    (void)state;
    on_every_backend(run_replacements);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(requests_are_awaited_cancelled_and_aborted_at_once),
        SCRATCH_TEST(a_writer_keeps_every_record_that_it_took_before_closing),
        SCRATCH_TEST(a_store_is_closed_under_puts_gets_and_deletes),
        SCRATCH_TEST(rivals_replace_one_path_and_readers_see_whole_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
