/* What may and may not happen under the library's locks, with threads stopped at chosen calls. */
#include <pthread.h>
#include <unistd.h>

#include "engine/core/file.h"
#include "engine/core/request.h"
#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

/* How long a rival gets: to do what it must be able to, and to show that it can't. */
enum { PATIENCE_MS = 30000, MOMENT_MS = 100 };

static struct {
    ferry_engine *engine;
    ferry_file *file;
    ferry_store *store;
    ferry_writer *writer;
    pthread_t rival;
    _Atomic bool rival_is_done, rival_was_in_time;
    _Atomic int result;
    _Atomic unsigned callbacks;
    char data[8 * KIB];
} shared;

static void start_rival(void *(*run)(void *), int wait_ms)
{
    shared.rival_is_done = false;
    if (pthread_create(&shared.rival, NULL, run, NULL) != 0)
        abort();
    for (int ms = 0; ms < wait_ms && !shared.rival_is_done; ms++)
        usleep(1000);
    shared.rival_was_in_time = shared.rival_is_done;
}

static void *end_rival(int result)
{
    shared.result = result;
    shared.rival_is_done = true;
    return NULL;
}

/* ---- A slow fstat ---- */

static void *write_and_close_another_file(void *unused)
{
    (void)unused;
    return end_rival(ferry_write_file(shared.engine, "other", "x", 1, 0, NULL));
}

static void let_rival_write(void)
{
    start_rival(write_and_close_another_file, PATIENCE_MS);
}

static void *close_the_file(void *unused)
{
    (void)unused;
    return end_rival(ferry_file_close(shared.file));
}

static void let_rival_close(void)
{
    start_rival(close_the_file, MOMENT_MS);
}

static void a_slow_fstat_holds_up_only_the_closing_of_its_file(void **state)
{
    (void)state;
    put_cold_file("file", "hello", 5);
    shared.engine = make_engine(NULL);
    shared.file = open_file(shared.engine, "file", FERRY_OPEN_READ);
    for (int closes = 0; closes < 2; closes++) {
        uint64_t size = 0;
        precede_call("fstat", closes ? let_rival_close : let_rival_write);
        assert_ok(ferry_file_size(shared.file, &size));
        pthread_join(shared.rival, NULL);
        assert_int_equal(size, 5);
        assert_int_equal(shared.result, 0);
        assert_int_equal(shared.rival_was_in_time, !closes);
    }
    ferry_file_free(shared.file);
    ferry_engine_free(shared.engine);
}

/* ---- Cancelling, while the engine goes ---- */

static void *free_everything(void *unused)
{
    (void)unused;
    ferry_file_free(shared.file);
    ferry_store_free(shared.store);
    ferry_engine_free(shared.engine);
    return end_rival(0);
}

static void let_rival_free(void)
{
    device.is_stalled = false;
    start_rival(free_everything, MOMENT_MS);
}

static ferry_request *put(size_t size)
{
    ferry_request *request;
    assert_ok(ferry_store_put(shared.store, "k", 1, &(ferry_segment){shared.data, size, 0, NULL},
                              &request));
    return request;
}

static void open_stalled_store(void)
{
    shared.engine = make_faulty_engine(OPTIONS(.threads = 1), 1);
    assert_ok(ferry_store_create(shared.engine, (const char *[]){"."}, 1, NULL, &shared.store));
    device.is_stalled = true;
}

/* The rig aborts at a write to an eventfd that has been closed. */
static void cancelling_wakes_no_worker_of_a_freed_engine(void **state)
{
    (void)state;
    open_stalled_store();
    shared.file = open_file(shared.engine, "file", CREATE);
    /* Cancelling the second lets the third run, and so wakes the worker. */
    ferry_request *second;
    assert_ok(ferry_write(shared.file, shared.data, 4 * KIB, 0, NULL));
    assert_ok(ferry_write(shared.file, shared.data, 8 * KIB, 0, &second));
    assert_ok(ferry_write(shared.file, shared.data, 4 * KIB, 4 * KIB, NULL));
    await_queued(1);
    precede_call("eventfd_write", let_rival_free);
    assert_true(ferry_request_cancel(second));
    pthread_join(shared.rival, NULL);
    assert_false(shared.rival_was_in_time);
    assert_int_equal(finish(second), -ECANCELED);
}

/* ---- Callbacks ---- */

static void *use_the_store(void *unused)
{
    (void)unused;
    return end_rival(ferry_store_value_size(shared.store, "k", 1, &(uint64_t){0}));
}

/* It is a rival that takes the lock, so that a failure is not a hang. */
static void let_rival_use(void *use)
{
    shared.callbacks++;
    start_rival(*(void *(**)(void *))use, PATIENCE_MS);
}

static void (*tell_group)(void *);

static void get_and_then_tell_group(void *group)
{
    static char into[4 * KIB];
    if (ferry_store_get(shared.store, "k", 1, &(ferry_segment){into, sizeof into, 0, NULL}, NULL) <
        0)
        abort();
    tell_group(group);
}

/* Another thread's get could come between the end of the latest write and that of its put. */
static void slip_in_a_get(void)
{
    pthread_mutex_lock(&shared.engine->lock);
    FERRY_LIST_EACH (link, &shared.engine->files) {
        ferry_link *requests = &FERRY_OWNER(link, ferry_file, membership)->requests;
        if (ferry_list_empty(requests))
            continue;
        ferry_request *part = FERRY_OWNER(requests->previous, ferry_request, in_file);
        tell_group = part->callback;
        part->callback = get_and_then_tell_group;
    }
    pthread_mutex_unlock(&shared.engine->lock);
}

static void assert_one_callback_met_no_lock(void)
{
    assert_int_equal(atomic_exchange(&shared.callbacks, 0), 1);
    pthread_join(shared.rival, NULL);
    assert_true(shared.rival_was_in_time);
}

static void a_cancelled_puts_callback_may_use_the_store(void **state)
{
    (void)state;
    open_stalled_store();
    ferry_request *first = put(4 * KIB), *second = put(4 * KIB);
    await_queued(1);
    void *(*use)(void *) = use_the_store;
    assert_ok(ferry_request_on_done(second, let_rival_use, &use));
    slip_in_a_get();
    assert_true(ferry_request_cancel(second));
    assert_one_callback_met_no_lock();
    assert_int_equal(shared.result, 0);
    device.is_stalled = false;
    assert_ok(finish(first));
    assert_int_equal(finish(second), -ECANCELED);
    ferry_store_free(shared.store);
    ferry_engine_free(shared.engine);
}

static void *use_the_writer(void *unused)
{
    (void)unused;
    return end_rival(ferry_writer_drain(shared.writer, 0));
}

static void unstall(void)
{
    device.is_stalled = false;
}

static void an_aborted_writes_callback_may_use_the_writer(void **state)
{
    (void)state;
    shared.engine = make_faulty_engine(OPTIONS(.threads = 1, .queue_depth = 1), 1);
    assert_ok(ferry_writer_open(shared.engine, "file", NULL, &shared.writer));
    device.is_stalled = true;
    const ferry_segment segment = {shared.data, 4 * KIB, 0, NULL};
    ferry_request *waiting;
    assert_ok(ferry_writer_submit(shared.writer, &segment, NULL));
    await_queued(1);
    assert_ok(ferry_writer_submit(shared.writer, &segment, &waiting));
    void *(*use)(void *) = use_the_writer;
    assert_ok(ferry_request_on_done(waiting, let_rival_use, &use));
    precede_call("eventfd_write", unstall);
    ferry_writer_abort(shared.writer);
    assert_one_callback_met_no_lock();
    assert_int_equal(shared.result, -ECANCELED);
    assert_int_equal(finish(waiting), -ECANCELED);
    ferry_writer_free(shared.writer);
    ferry_engine_free(shared.engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_slow_fstat_holds_up_only_the_closing_of_its_file),
        SCRATCH_TEST(cancelling_wakes_no_worker_of_a_freed_engine),
        SCRATCH_TEST(a_cancelled_puts_callback_may_use_the_store),
        SCRATCH_TEST(an_aborted_writes_callback_may_use_the_writer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
