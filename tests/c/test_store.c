/* The swap store against a model, a faulty device and failing calls. */
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

static const char *const three[] = {"a", "b", "c"};

static ferry_store *make_store(ferry_engine *engine, size_t count, uint64_t capacity)
{
    for (size_t i = 0; i < count && i < 3; i++)
        mkdir(three[i], 0700);
    const ferry_store_options options = {.struct_size = sizeof options, .capacity = capacity};
    ferry_store *store;
    ferry_engine *own = engine ? NULL : make_engine(NULL);
    assert_ok(ferry_store_create(engine ? engine : own, three, count, &options, &store));
    ferry_engine_free(own);
    return store;
}

static void end_store(ferry_store *store, size_t count)
{
    assert_ok(ferry_store_close(store));
    ferry_store_free(store);
    for (size_t i = 0; i < count && i < 3; i++)
        assert_ok(rmdir(three[i]));
}

static ferry_store_stats store_stats(ferry_store *store)
{
    ferry_store_stats stats = {.struct_size = sizeof stats};
    assert_ok(ferry_store_get_stats(store, &stats));
    return stats;
}

static int put(ferry_store *store, uint64_t key, const void *data, size_t size,
               ferry_request **request)
{
    const ferry_segment source = {.data = (void *)data, .size = size};
    return ferry_store_put(store, &key, sizeof key, &source, request);
}

static int get(ferry_store *store, uint64_t key, void *data, size_t size, ferry_request **request)
{
    const ferry_segment into = {.data = data, .size = size};
    return ferry_store_get(store, &key, sizeof key, &into, request);
}

static int drop(ferry_store *store, uint64_t key)
{
    return ferry_store_delete(store, &key, sizeof key);
}

static int put_now(ferry_store *store, uint64_t key, const void *data, size_t size)
{
    ferry_request *request;
    int rc = put(store, key, data, size, &request);
    return rc < 0 ? rc : finish(request);
}

static int get_now(ferry_store *store, uint64_t key, void *data, size_t size)
{
    ferry_request *request;
    int rc = get(store, key, data, size, &request);
    return rc < 0 ? rc : finish(request);
}

static void assert_value(ferry_store *store, uint64_t key, const void *expected, size_t size)
{
    char *found = random_bytes(size + 1, key);
    assert_ok(get_now(store, key, found, size));
    assert_int_equal(memcmp(found, expected, size), 0);
    free(found);
}

/* Every power of two up to the limit is as likely, and a quarter are whole pages. */
static size_t random_size(uint64_t *seed, unsigned limit_bits)
{
    const size_t size = random_below(seed, (uint64_t)2 << random_below(seed, limit_bits));
    return random_below(seed, 4) ? size : ferry_align_down(size, 4 * KIB);
}

typedef struct player {
    ferry_store *store;
    const char *pool;
    uint64_t first_key;
    unsigned mismatches;
} player;

/* Puts, gets and deletes that wait for nothing, with each get checked much later. */
static void *play(void *argument)
{
    enum { KEYS = 12, ROUNDS = 700, GETS = 16 };
    player *self = argument;
    struct value {
        const char *data;
        size_t size;
    } model[KEYS] = {0};
    struct {
        ferry_request *request;
        char *into;
        struct value expected;
    } gets[GETS] = {0};
    uint64_t seed = self->first_key + 1;
    for (unsigned round = 0; round < ROUNDS + GETS; round++) {
        __auto_type slot = &gets[round % GETS];
        if (slot->request) {
            self->mismatches += finish(slot->request) != 0 ||
                                memcmp(slot->into, slot->expected.data, slot->expected.size) != 0;
            free(slot->into);
            slot->request = NULL;
        }
        if (round >= ROUNDS)
            continue;
        const uint64_t index = random_below(&seed, KEYS), key = self->first_key + index;
        const uint64_t choice = random_below(&seed, 8);
        struct value *value = &model[index];
        if (value->data && choice < 3) {
            slot->into = malloc(value->size + 1);
            slot->expected = *value;
            self->mismatches += get(self->store, key, slot->into, value->size, &slot->request) != 0;
        } else if (choice == 3) {
            self->mismatches += drop(self->store, key) != (value->data ? 0 : -ENOENT);
            value->data = NULL;
        } else {
            if (!value->data || choice > 5)
                value->size = random_size(&seed, 21);
            value->data = self->pool + random_below(&seed, MIB);
            self->mismatches += put(self->store, key, value->data, value->size, NULL) != 0;
        }
    }
    return NULL;
}

static void play_together(ferry_engine *engine, size_t directories)
{
    ferry_store *store = make_store(engine, directories, 0);
    char *pool = random_bytes(3 * MIB, 1);
    player players[] = {{store, pool, 0, 0}, {store, pool, 100, 0}};
    pthread_t other;
    assert_ok(pthread_create(&other, NULL, play, &players[1]));
    play(&players[0]);
    assert_ok(pthread_join(other, NULL));
    assert_int_equal(players[0].mismatches + players[1].mismatches, 0);
    end_store(store, directories);
    free(pool);
    ferry_engine_free(engine);
}

static void matches_a_model_on_every_backend(void **state)
{
    (void)state;
    size_t directories = 1;
    for (const char *const *backend = real_backends(); *backend; backend++)
        play_together(make_engine(OPTIONS(.backend = *backend)), directories++);
    play_together(make_engine(OPTIONS(.direct = FERRY_OFF)), 2);
}

static void matches_a_model_on_an_erratic_device(void **state)
{
    (void)state;
    ferry_engine *engine = make_faulty_engine(OPTIONS(.block_size = 128 * KIB), 7);
    device.is_erratic = true;
    play_together(engine, 3);
}

static void matches_a_model_without_holes_or_unnamed_files(void **state)
{
    (void)state;
    use_plain_file_system(true);
    ferry_store *store = make_store(NULL, 1, MIB);
    assert_int_equal(count_entries("a"), 0);
    end_store(store, 1);
    play_together(make_engine(NULL), 2);
    use_plain_file_system(false);
}

static void strided_values_survive_being_cut_anywhere(void **state)
{
    (void)state;
    /* No stripe ends on an item, a row or a plane. */
    enum { ITEM = 12, PLANES = 37, ROWS = 53, COLUMNS = 61, SIZE = ITEM * PLANES * ROWS * COLUMNS };
    const int64_t shape[] = {PLANES, 1, ROWS, COLUMNS};
    const int64_t strides[] = {ITEM, 0, (int64_t)-ITEM * PLANES * COLUMNS, (int64_t)ITEM * PLANES};
    const ferry_layout layout = {.struct_size = sizeof layout,
                                 .item_size = ITEM,
                                 .dimensions = 4,
                                 .shape = shape,
                                 .strides = strides,
                                 .sign_bytes = 1 << 3 | 1 << 11};
    char *memory = random_bytes(SIZE, 1), *copy = random_bytes(SIZE, 2), *packed = malloc(SIZE);
    const size_t first = (size_t)(-strides[2] * (ROWS - 1));
    for (int64_t i = 0; i < SIZE; i++) {
        const int64_t item = i / ITEM, byte = i % ITEM;
        const char *at = memory + first + item / COLUMNS / ROWS * strides[0] +
                         item / COLUMNS % ROWS * strides[2] + item % COLUMNS * strides[3];
        packed[i] = (char)(at[byte] ^ (layout.sign_bytes >> byte & 1 ? 0x80 : 0));
    }

    ferry_store *store = make_store(NULL, 3, 0);
    const uint64_t key = 1;
    assert_ok(ferry_store_put(store, &key, sizeof key,
                              &(ferry_segment){memory + first, SIZE, 0, &layout}, NULL));
    assert_value(store, key, packed, SIZE);
    assert_ok(put(store, key, packed, SIZE, NULL));
    ferry_request *request;
    assert_ok(ferry_store_get(store, &key, sizeof key,
                              &(ferry_segment){copy + first, SIZE, 0, &layout}, &request));
    assert_ok(finish(request));
    assert_int_equal(memcmp(copy, memory, SIZE), 0);

    assert_fails(ferry_store_put(store, &key, sizeof key,
                                 &(ferry_segment){memory + first, SIZE - 1, 0, &layout}, NULL),
                 EINVAL, "does not describe");
    assert_value(store, key, packed, SIZE);
    end_store(store, 3);
    free(memory);
    free(copy);
    free(packed);
}

static void overwrites_in_place_without_a_copy(void **state)
{
    (void)state;
    const size_t size = 8 * MIB;
    char *memory = random_bytes(size + 4 * KIB, 1), *into = random_bytes(size + 4 * KIB, 2);
    ferry_engine *engine = make_engine(OPTIONS(.direct = FERRY_ON));
    ferry_store *store = make_store(engine, 2, 0);
    assert_ok(put_now(store, 1, memory + 64, size));
    const uint64_t disk_bytes = store_stats(store).disk_bytes;
    fail_call("fallocate", 0, EIO);
    for (size_t shift = 0; shift < 4 * KIB; shift += 1365) {
        assert_ok(put(store, 1, memory + shift, size, NULL));
        assert_ok(get_now(store, 1, into + shift, size));
        assert_int_equal(memcmp(into + shift, memory + shift, size), 0);
    }
    assert_false(stop_failing());
    assert_in_range(store_stats(store).disk_bytes, size, disk_bytes + 16 * KIB);
    assert_in_range(stats_of(engine).staged_bytes, 1, 4 * KIB * 9);
    end_store(store, 2);
    ferry_engine_free(engine);
    free(memory);
    free(into);
}

static void a_get_never_follows_a_failed_or_cancelled_put(void **state)
{
    (void)state;
    const size_t size = MIB;
    char *old = random_bytes(size, 1), *new = random_bytes(size, 2), *into = random_bytes(size, 3);
    ferry_engine *engine = make_faulty_engine(OPTIONS(.block_size = 64 * KIB, .queue_depth = 2), 1);
    ferry_store *store = make_store(engine, 2, 0);
    for (int is_cancelled = 0; is_cancelled < 2; is_cancelled++) {
        assert_ok(put_now(store, 1, old, size));
        ferry_request *writing, *reading;
        device.is_stalled = true;
        assert_ok(put(store, 1, new, size, &writing));
        assert_ok(get(store, 1, into, size, &reading));
        assert_fails(ferry_store_drain(store, MILLISECOND_NS), ETIMEDOUT, "still running");
        device.error_offset = 256 * KIB;
        device.write_error = is_cancelled ? 0 : -EIO;
        if (is_cancelled)
            assert_true(ferry_request_cancel(writing));
        device.is_stalled = false;

        assert_fails(finish(reading), EIO, is_cancelled ? "was cancelled" : "cannot write");
        assert_true(ferry_request_done(writing));
        assert_false(ferry_request_cancel(writing));
        assert_int_equal(finish(writing), is_cancelled ? -ECANCELED : -EIO);
        assert_int_equal(strlen(ferry_last_error()->path), 1);
        device.write_error = 0;
        assert_fails(get_now(store, 1, into, size), EIO, "the value was lost");
    }
    assert_ok(put(store, 1, new, size, NULL));
    assert_value(store, 1, new, size);
    end_store(store, 2);
    ferry_engine_free(engine);
    free(old);
    free(new);
    free(into);
}

static void close_reports_a_put_that_nobody_waited_for(void **state)
{
    (void)state;
    ferry_engine *engine = make_faulty_engine(NULL, 1);
    ferry_store *store = make_store(engine, 1, 0);
    ferry_engine_free(engine);
    device.write_error = -EIO;
    ferry_request *request;
    assert_ok(put(store, 1, "x", 1, &request));
    assert_ok(drop(store, 1));
    assert_fails(ferry_store_close(store), EIO, "a: cannot write");
    assert_fails(put(store, 1, "x", 1, NULL), EBADF, "closed");
    end_store(store, 1);
    assert_fails(finish(request), EIO, "cannot write");
}

static void deleting_spares_the_space_of_a_running_get(void **state)
{
    (void)state;
    const size_t size = 4 * MIB;
    char *value = random_bytes(size, 1), *into = random_bytes(size, 2);
    ferry_engine *engine = make_faulty_engine(NULL, 1);
    ferry_store *store = make_store(engine, 1, 0);
    assert_ok(put_now(store, 1, value, size));
    device.is_stalled = true;
    ferry_request *request;
    assert_ok(get(store, 1, into, size, &request));
    assert_ok(drop(store, 1));
    assert_true(store_stats(store).disk_bytes >= size);
    device.is_stalled = false;
    assert_ok(finish(request));
    assert_int_equal(memcmp(into, value, size), 0);
    assert_in_range(store_stats(store).disk_bytes, 0, 256 * KIB);
    end_store(store, 1);
    ferry_engine_free(engine);
    free(value);
    free(into);
}

static void capacity_is_reserved_and_enforced(void **state)
{
    (void)state;
    char *data = random_bytes(4 * MIB, 1);
    ferry_store *store = make_store(NULL, 2, 4 * MIB);
    assert_in_range(store_stats(store).disk_bytes, 4 * MIB, 4 * MIB + 64 * KIB);
    assert_ok(put_now(store, 1, data, 4 * MIB - 5));
    assert_ok(put_now(store, 2, data, 5));
    assert_fails(put_now(store, 2, data + 1, 6), ENOSPC, "4194305, and its capacity is 4194304");
    assert_fails(put_now(store, 3, data, 1), ENOSPC, "capacity");
    assert_fails(ferry_store_reserve(store, 5 * MIB), ENOSPC, "capacity");
    assert_value(store, 2, data, 5);
    assert_int_equal(store_stats(store).keys, 2);
    assert_ok(drop(store, 1));
    assert_true(store_stats(store).disk_bytes >= 4 * MIB);
    end_store(store, 2);
    free(data);
}

static void bad_arguments_are_refused(void **state)
{
    (void)state;
    ferry_store *store;
    assert_fails(ferry_store_create(NULL, three, 0, NULL, &store), EINVAL, "1 to 64");
    ferry_engine *engine = make_engine(NULL);
    assert_fails(ferry_store_create(engine, three, 1, NULL, &store), ENOENT, "a: cannot make");
    ferry_engine_free(engine);
    assert_fails(ferry_store_create(NULL, (const char *[]){NULL}, 1, NULL, &store), EINVAL, "NULL");
    assert_null(store);
    store = make_store(NULL, 1, 0);
    char byte[2] = {0};
    assert_fails(ferry_store_reserve(store, (uint64_t)1 << 60), ENOSPC, "1152921504606846976");
    assert_fails(put(store, 1, NULL, 1, NULL), EINVAL, "address");
    assert_fails(ferry_store_put(store, "k", 1, &(ferry_segment){byte, 1, 1, NULL}, NULL), EINVAL,
                 "offset");
    assert_fails(ferry_store_delete(store, byte, SIZE_MAX), EINVAL, "a key may have");
    assert_fails(get_now(store, 1, byte, 1), ENOENT, "no such key");
    assert_ok(ferry_store_put(store, NULL, 0, &(ferry_segment){0}, NULL));
    assert_ok(put_now(store, 1, byte, 1));
    assert_fails(get_now(store, 1, byte, 2), EINVAL, "has 1 bytes, but the destination has 2");
    assert_fails(drop(NULL, 1), EINVAL, "NULL");
    end_store(store, 1);
}

/* Whichever call fails, a key has its old value, its new one, or an error. */
static void survives_any_failing_call(void **state)
{
    (void)state;
    const size_t old_size = 5000, new_size = MIB + 1;
    char *data = random_bytes(2 * MIB, 1), *into = random_bytes(2 * MIB, 2);
    ferry_engine *engine = make_engine(NULL);
    bool was_reached = true;
    unsigned skipped = 0;
    for (; was_reached; skipped++) {
        ferry_store *store = make_store(engine, 2, 0), *other;
        assert_ok(put_now(store, 1, data, old_size));
        fail_call(NULL, skipped, ENOSPC);
        (void)ferry_store_create(engine, three, 2, NULL, &other);
        ferry_request *request;
        const int started = put(store, 1, data + 1, new_size, &request);
        const int finished = started == 0 ? finish(request) : 0;
        was_reached = stop_failing();
        if (started < 0)
            assert_value(store, 1, data, old_size);
        else if (finished < 0)
            assert_fails(get_now(store, 1, into, new_size), EIO, "lost");
        else
            assert_value(store, 1, data + 1, new_size);
        ferry_store_free(other);
        end_store(store, 2);
    }
    assert_true(skipped > 15);
    ferry_engine_free(engine);
    free(data);
    free(into);
}

typedef struct heirloom {
    ferry_store *store;
    ferry_request *request;
} heirloom;

static bool use_in_child(void *argument)
{
    const heirloom *inherited = argument;
    const bool passed = ferry_request_wait(inherited->request, FERRY_FOREVER) == -ECANCELED &&
                        put(inherited->store, 1, "y", 1, NULL) == -EBADF &&
                        ferry_store_close(inherited->store) == 0;
    ferry_store_free(inherited->store);
    return passed;
}

static void a_child_leaves_its_parents_store_alone(void **state)
{
    (void)state;
    if (!CAN_FORK)
        return;
    ferry_engine *engine = make_faulty_engine(NULL, 1);
    heirloom inherited = {.store = make_store(engine, 1, 0)};
    device.is_stalled = true;
    assert_ok(put(inherited.store, 1, "x", 1, &inherited.request));
    assert_child_passed(start_child(use_in_child, &inherited));
    device.is_stalled = false;
    assert_ok(finish(inherited.request));
    assert_value(inherited.store, 1, "x", 1);
    end_store(inherited.store, 1);
    ferry_engine_free(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(matches_a_model_on_every_backend),
        SCRATCH_TEST(matches_a_model_on_an_erratic_device),
        SCRATCH_TEST(matches_a_model_without_holes_or_unnamed_files),
        SCRATCH_TEST(strided_values_survive_being_cut_anywhere),
        SCRATCH_TEST(overwrites_in_place_without_a_copy),
        SCRATCH_TEST(a_get_never_follows_a_failed_or_cancelled_put),
        SCRATCH_TEST(close_reports_a_put_that_nobody_waited_for),
        SCRATCH_TEST(deleting_spares_the_space_of_a_running_get),
        SCRATCH_TEST(capacity_is_reserved_and_enforced),
        SCRATCH_TEST(bad_arguments_are_refused),
        SCRATCH_TEST(survives_any_failing_call),
        SCRATCH_TEST(a_child_leaves_its_parents_store_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
