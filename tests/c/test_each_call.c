/*
 * Every allocation and system call of each kind of work fails in turn. Each time the work gives the
 * right result or an error that names the cause, and the same engine then does it again.
 */
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/adamw_model.h"
#include "support/failing_calls.h"
#include "support/forged_model.h"
#include "support/support.h"

enum { SIZE = 300001, PATCH_AT = 5001, PATCH_SIZE = SIZE, ELEMENTS = 9001 };

static char *old_data, *new_data, *found;
static bool has_acl;

/* The work's first failure, since clearing up may record others. */
static ferry_error failure;
static char failure_reason[1024];

static bool ok(int rc)
{
    if (rc < 0 && !failure.code) {
        failure = *ferry_last_error();
        assert_int_equal(failure.code, rc);
        (void)snprintf(failure_reason, sizeof failure_reason, "%s", failure.reason);
    }
    return rc == 0;
}

static void put_old_file(void)
{
    put_cold_file("file", old_data, SIZE);
    has_acl = give_access_list("file");
}

/* ---- Kinds of work, each with what must hold after it ---- */

static void start_engine(ferry_engine *model)
{
    ferry_engine_options options = {.struct_size = sizeof options};
    ferry_engine *engine = NULL;
    if (ok(ferry_engine_get_options(model, &options)) &&
        ok(ferry_settings_read("settings", &options)) && ok(ferry_engine_create(&options, &engine)))
        ok(ferry_read_file(engine, "file", found, SIZE, 0, NULL));
    ferry_engine_free(engine);
}

static void load(ferry_engine *engine)
{
    uint32_t checksums[2];
    const ferry_transfer_options options = {sizeof options, FERRY_ON, 0, checksums};
    const ferry_layout backwards = {sizeof backwards, 1, 1, (int64_t[]){1},
                                    (int64_t[]){-1},  0, 0, 0};
    const ferry_segment segments[] = {{found + 1, SIZE - 1, 1, NULL}, {found, 1, 0, &backwards}};
    ferry_file *file;
    ferry_request *request;
    if (ok(ferry_file_open(engine, "file", FERRY_OPEN_READ, &file)) &&
        ok(read_now(file, found, SIZE / 2, 1)) &&
        ok(ferry_read_many(file, segments, 2, &options, &request)) && ok(finish(request))) {
        assert_int_equal(checksums[0], ferry_crc32(0, old_data + 1, SIZE - 1));
        ok(ferry_file_close(file));
    }
    ferry_file_free(file);
}

static void check_loaded(void)
{
    assert_true(failure.code || memcmp(found, old_data, SIZE) == 0);
    memset(found, 0, SIZE);
    assert_file_holds("file", old_data, SIZE);
}

static void save(ferry_engine *engine)
{
    ok(ferry_write_file(engine, "file", new_data, SIZE, 0, NULL));
}

static void stream(ferry_engine *engine)
{
    const ferry_writer_options options = {sizeof options, 32 * KIB, 2, 0};
    ferry_writer *writer;
    if (ok(ferry_writer_open(engine, "file", &options, &writer)) &&
        ok(ferry_writer_write(writer, new_data, 70001)) &&
        ok(ferry_writer_submit(writer, &(ferry_segment){new_data + 70001, SIZE - 70001, 0, NULL},
                               NULL)))
        ok(ferry_writer_close(writer));
    ferry_writer_free(writer);
}

static void check_saved(void)
{
    const bool is_new = !failure.code || strstr(failure_reason, "sync its directory");
    assert_file_holds("file", is_new ? new_data : old_data, SIZE);
    assert_int_equal(has_access_list("file"), has_acl);
    put_old_file();
}

static void patch(ferry_engine *engine)
{
    const ferry_segment overlapping[] = {{old_data, 10, PATCH_AT, NULL},
                                         {new_data, PATCH_SIZE, PATCH_AT, NULL}};
    ferry_file *file;
    if (ok(ferry_file_open(engine, "file", CREATE, &file)) &&
        ok(ferry_write_many(file, overlapping, 2, NULL, NULL)) && ok(ferry_file_sync(file)))
        ok(ferry_file_close(file));
    ferry_file_free(file);
}

static void check_patched(void)
{
    memcpy(found, old_data, PATCH_AT);
    memcpy(found + PATCH_AT, new_data, PATCH_SIZE);
    if (failure.code)
        assert_int_equal(truncate("file", PATCH_AT), 0);
    assert_file_holds("file", found, failure.code ? PATCH_AT : PATCH_AT + PATCH_SIZE);
    put_old_file();
}

static void read_checkpoint(ferry_engine *engine)
{
    const ferry_tensor_part parts[] = {{LARGE, {found + 6, SIZE - 6, 0, NULL}},
                                       {BIAS, {found, 6, 0, NULL}}};
    ferry_checkpoint *checkpoint;
    if (ok(ferry_checkpoint_open(engine, "model", 0, &checkpoint)) &&
        ok(read_parts(checkpoint, parts, COUNT_OF(parts))))
        ok(ferry_checkpoint_verify(checkpoint));
    ferry_checkpoint_free(checkpoint);
}

static void check_checkpoint_read(void)
{
    assert_true(failure.code || (memcmp(found, model_bytes(BIAS), 6) == 0 &&
                                 memcmp(found + 6, model_bytes(LARGE), SIZE - 6) == 0));
    memset(found, 0, SIZE);
}

static void step(ferry_engine *engine)
{
    const uint64_t elements = ELEMENTS;
    const ferry_adamw_options options = {sizeof options, .memory_limit = 1, .threads = 2};
    ferry_adamw_update update = {sizeof update,        .values = found, .gradient = new_data,
                                 .learning_rate = 0.1, .beta1 = 0.9,    .beta2 = 0.9,
                                 .epsilon = 1};
    memcpy(found, old_data, SIZE);
    ferry_store *store;
    ferry_adamw *adamw = NULL;
    bool is_well = ok(ferry_store_create(engine, (const char *[]){"."}, 1, NULL, &store)) &&
                   ok(ferry_adamw_create(store, &options, &adamw)) &&
                   ok(ferry_adamw_add(adamw, &elements, 1, FERRY_FLOAT32, 0));
    while (is_well && ++update.step <= 2)
        is_well = ok(ferry_adamw_step(adamw, &update, 1, NULL));
    ferry_adamw_free(adamw);
    ferry_store_free(store);
}

static void check_stepped(void)
{
    static char values[SIZE];
    static float state[2][ELEMENTS];
    static ferry_adamw_update update = {
        .learning_rate = 0.1, .beta1 = 0.9, .beta2 = 0.9, .epsilon = 1};
    if (!update.step)
        memcpy(values, old_data, SIZE);
    while (update.step < 2) {
        update.step++;
        update_in_memory(&update, ELEMENTS, values, new_data,
                         (float *[]){state[0], state[1], 0, 0});
    }
    assert_true(failure.code || memcmp(found, values, SIZE) == 0);
}

/* ---- The rig ---- */

static void sweep(const char *backend, void (*work)(ferry_engine *), void (*check)(void))
{
    const holdings before = held_now();
    ferry_engine *engine = make_engine(
        OPTIONS(.backend = backend, .threads = 1, .queue_depth = 4, .staging_bytes = MIB));
    const int entries = count_entries(".");
    unsigned failures = 0;
    for (unsigned skipped = 0, was_reached = true; was_reached; skipped++) {
        failure.code = 0;
        fail_call(NULL, skipped, EIO);
        work(engine);
        was_reached = stop_failing();
        if (failure.code && !(was_reached && (failure.code == -EIO || failure.code == -ENOMEM) &&
                              strstr(failure_reason, strerror(-failure.code))))
            fail_msg("%s: call %u, %s, gave: %s", backend, skipped, failed_call(), failure_reason);
        failures += failure.code != 0;
        check();
        assert_int_equal(count_entries("."), entries);
        if (failure.code) {
            failure.code = 0;
            work(engine);
            assert_int_equal(failure.code, 0);
            check();
        }
    }
    assert_true(failures >= 5);
    ferry_engine_free(engine);
    const holdings after = held_now();
    assert_int_equal(after.blocks, before.blocks);
    assert_int_equal(after.mapped_bytes, before.mapped_bytes);
    assert_int_equal(after.threads, before.threads);
    assert_int_equal(after.descriptors, before.descriptors);
}

static void sweep_all(void (*work)(ferry_engine *), void (*check)(void))
{
    skip_syncs(false);
    put_old_file();
    put_cold_file("settings", "threads = 2", 11);
    skip_syncs(true);
    /* The slow builds keep to one backend. */
    for (const char *const *name = real_backends(); !IS_SLOW && *name; name++)
        sweep(*name, work, check);
    use_plain_file_system(true);
    sweep("threads", work, check);
    use_plain_file_system(false);
}

#define SWEEP_TEST(name, work, check)                                                              \
    static void name(void **state)                                                                 \
    {                                                                                              \
        (void)state;                                                                               \
        sweep_all(work, check);                                                                    \
    }
SWEEP_TEST(starting_an_engine, start_engine, check_loaded)
SWEEP_TEST(loading, load, check_loaded)
SWEEP_TEST(saving, save, check_saved)
SWEEP_TEST(streaming, stream, check_saved)
SWEEP_TEST(patching_a_shared_file, patch, check_patched)
SWEEP_TEST(stepping, step, check_stepped)

static void reading_a_sharded_checkpoint(void **state)
{
    (void)state;
    forge_folder();
    sweep_all(read_checkpoint, check_checkpoint_read);
}

int main(void)
{
    old_data = random_numbers(SIZE, 1);
    new_data = random_numbers(SIZE, 2);
    found = random_bytes(PATCH_AT + PATCH_SIZE, 3);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(starting_an_engine),
        SCRATCH_TEST(loading),
        SCRATCH_TEST(reading_a_sharded_checkpoint),
        SCRATCH_TEST(saving),
        SCRATCH_TEST(streaming),
        SCRATCH_TEST(patching_a_shared_file),
        SCRATCH_TEST(stepping),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
