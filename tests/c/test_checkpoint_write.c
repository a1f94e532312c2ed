/* Writing checkpoints, checked by reading them back. */
#include <stdio.h>
#include <unistd.h>

#include "support/failing_calls.h"
#include "support/support.h"

#define TEXT(literal) ((ferry_text){literal, sizeof(literal) - 1})
#define WRITE_OPTIONS(...)                                                                         \
    (&(ferry_checkpoint_write_options){.struct_size = sizeof(ferry_checkpoint_write_options),      \
                                       __VA_ARGS__})

enum { LARGE = 300001, TENSORS = 3, TWO_SHARDS = 100 };
static char *editions[2];

static void describe(ferry_tensor *tensors, const char *data)
{
    static const int64_t matrix[] = {2, 3}, large = LARGE;
    tensors[0] = (ferry_tensor){TEXT("matrix"), "F32", 2, matrix, data, NULL};
    tensors[1] = (ferry_tensor){TEXT("step \"\n"), "I64", 0, NULL, data + 1, NULL};
    tensors[2] = (ferry_tensor){TEXT("large"), "U8", 1, &large, data + 2, NULL};
}

static bool holds(ferry_checkpoint *checkpoint, const char *name, const void *data, size_t size)
{
    ferry_tensor_info info = {.struct_size = sizeof info};
    ferry_tensor_part part = {.into = {malloc(size), size, 0, NULL}};
    ferry_request *request;
    assert_ok(ferry_checkpoint_find(checkpoint, name, &part.tensor));
    assert_ok(ferry_checkpoint_get_tensor(checkpoint, part.tensor, &info));
    assert_true(info.has_checksum && info.size == size);
    assert_ok(ferry_checkpoint_read(checkpoint, &part, 1, &request));
    assert_ok(finish(request));
    const bool is_same = memcmp(part.into.data, data, size) == 0;
    free(part.into.data);
    return is_same;
}

/* It must hold one of them whole. */
static int edition_at(ferry_engine *engine, const char *path)
{
    ferry_checkpoint *checkpoint;
    assert_ok(ferry_checkpoint_open(engine, path, 0, &checkpoint));
    const int edition = holds(checkpoint, "matrix", editions[1], 24);
    assert_true(holds(checkpoint, "matrix", editions[edition], 24));
    assert_true(holds(checkpoint, "step \"\n", editions[edition] + 1, 8));
    assert_true(holds(checkpoint, "large", editions[edition] + 2, LARGE));
    ferry_checkpoint_free(checkpoint);
    return edition;
}

typedef int saver(ferry_engine *engine, int edition, const ferry_checkpoint_write_options *options);

static int save_whole(ferry_engine *engine, int edition,
                      const ferry_checkpoint_write_options *options)
{
    ferry_tensor tensors[TENSORS];
    describe(tensors, editions[edition]);
    return ferry_checkpoint_write(engine, "saved", tensors, TENSORS, options);
}

static int save_each(ferry_engine *engine, int edition,
                     const ferry_checkpoint_write_options *options)
{
    ferry_tensor tensors[TENSORS];
    describe(tensors, editions[edition]);
    ferry_checkpoint_writer *writer;
    int rc = ferry_checkpoint_writer_open(engine, "saved", options, &writer);
    for (size_t i = 0; rc == 0 && i < TENSORS; i++)
        rc = ferry_checkpoint_writer_add(writer, &tensors[i], 1);
    if (rc == 0)
        rc = ferry_checkpoint_writer_close(writer);
    else if (writer && rc == -EIO)
        assert_int_equal(ferry_checkpoint_writer_close(writer), rc);
    ferry_checkpoint_writer_free(writer);
    return rc;
}

static saver *const savers[] = {save_whole, save_each};

static void files_and_shards_come_back_with_their_metadata(void **state)
{
    (void)state;
    const ferry_metadata metadata[] = {{TEXT("k\0"), TEXT("\xc3\xa9")}};
    ferry_engine *engine = make_engine(NULL);
    for (uint64_t limit = 0; limit <= TWO_SHARDS; limit += TWO_SHARDS) {
        for (int i = 0; i < 4; i++) {
            assert_ok(savers[i % 2](engine, i % 2,
                                    WRITE_OPTIONS(.metadata = metadata, .metadata_count = 1,
                                                  .max_shard_size = limit,
                                                  .flags = i / 2 ? FERRY_OPEN_IN_PLACE : 0)));
            assert_int_equal(edition_at(engine, "saved"), i % 2);
        }
        ferry_checkpoint *checkpoint;
        ferry_checkpoint_info info = {.struct_size = sizeof info};
        assert_ok(ferry_checkpoint_open(engine, "saved", 0, &checkpoint));
        assert_ok(ferry_checkpoint_get_info(checkpoint, &info));
        assert_true(info.files == 1U + !!limit && info.tensors == TENSORS);
        assert_true(info.metadata_count == 1 && info.metadata[0].key.size == 2);
        assert_string_equal(info.metadata[0].value.data, "\xc3\xa9");
        ferry_checkpoint_free(checkpoint);
        (void)unlink("saved");
    }
    ferry_engine_free(engine);
}

static void strided_memory_is_saved_in_row_major_order(void **state)
{
    (void)state;
    const int64_t shape[] = {3, 2}, strides[] = {1, 3};
    const ferry_layout transposed = {sizeof transposed, 1, 2, shape, strides, 0, 0, 0};
    const ferry_tensor tensor = {TEXT("t"), "U8", 2, shape, "abcdef", &transposed};
    ferry_engine *engine = make_engine(NULL);
    ferry_checkpoint *checkpoint;
    assert_ok(ferry_checkpoint_write(engine, "saved", &tensor, 1, NULL));
    assert_ok(ferry_checkpoint_open(engine, "saved", 0, &checkpoint));
    assert_true(holds(checkpoint, "t", "adbecf", 6));
    ferry_checkpoint_free(checkpoint);
    ferry_engine_free(engine);
}

static void a_refused_call_adds_nothing_and_the_writer_goes_on(void **state)
{
    (void)state;
    const int64_t three = 3, negative = -1, huge[] = {INT64_MAX, 4};
    const struct {
        ferry_tensor tensor;
        int error;
        const char *words;
    } cases[] = {
        {{TEXT("matrix"), "U8", 0, NULL, "x", NULL}, EEXIST, "same name, 'matrix'"},
        {{TEXT("__metadata__"), "U8", 0, NULL, "x", NULL}, EINVAL, "reserves"},
        {{TEXT("\xc3"), "U8", 0, NULL, "x", NULL}, EINVAL, "not UTF-8"},
        {{{NULL, 1}, "U8", 0, NULL, "x", NULL}, EINVAL, "not UTF-8"},
        {{TEXT("x"), "C128", 0, NULL, "x", NULL}, EINVAL, "no dtype"},
        {{TEXT("x"), NULL, 0, NULL, "x", NULL}, EINVAL, "no dtype"},
        {{TEXT("x"), "U8", 65, huge, "x", NULL}, EINVAL, "64 dimensions"},
        {{TEXT("x"), "U8", 1, NULL, "x", NULL}, EINVAL, "shape is NULL"},
        {{TEXT("x"), "U8", 1, &negative, "x", NULL}, EINVAL, "negative"},
        {{TEXT("x"), "U8", 2, huge, "x", NULL}, EINVAL, "too large"},
        {{TEXT("x"), "F4", 1, &three, "x", NULL}, EINVAL, "whole number of bytes"},
        {{TEXT("x"), "U8", 0, NULL, NULL, NULL}, EINVAL, "data of tensor 'x' is NULL"},
    };
    ferry_tensor tensors[TENSORS + 1];
    describe(tensors, editions[1]);
    ferry_engine *engine = make_engine(NULL);
    ferry_checkpoint_writer *writer;
    assert_ok(save_whole(engine, 0, NULL));
    assert_ok(ferry_checkpoint_writer_open(engine, "saved", NULL, &writer));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tensors[TENSORS] = cases[i].tensor;
        assert_fails(ferry_checkpoint_writer_add(writer, tensors, TENSORS + 1), cases[i].error,
                     cases[i].words);
        assert_fails(ferry_checkpoint_write(engine, "saved", tensors, TENSORS + 1,
                                            WRITE_OPTIONS(.flags = FERRY_OPEN_IN_PLACE)),
                     cases[i].error, cases[i].words);
    }
    assert_ok(ferry_checkpoint_writer_add(writer, tensors, TENSORS));
    assert_int_equal(edition_at(engine, "saved"), 0);
    assert_ok(ferry_checkpoint_writer_close(writer));
    assert_int_equal(edition_at(engine, "saved"), 1);
    ferry_save_info info = {.struct_size = sizeof info};
    assert_ok(ferry_checkpoint_writer_get_save_info(writer, &info));
    assert_null(info.obstacle);
    assert_fails(ferry_checkpoint_writer_add(writer, NULL, 0), EBADF, "closed");
    ferry_checkpoint_writer_free(writer);
    ferry_engine_free(engine);
}

static void bad_options_are_refused(void **state)
{
    (void)state;
    const ferry_metadata not_text[] = {{TEXT("k"), TEXT("\xff")}};
    assert_fails(save_whole(NULL, 0, WRITE_OPTIONS(.flags = FERRY_OPEN_WRITE)), EINVAL, "flags");
    assert_fails(save_each(NULL, 0, WRITE_OPTIONS(.max_shard_size = 1, .flags = FERRY_OPEN_FOLLOW)),
                 EINVAL, "flags");
    assert_fails(save_whole(NULL, 0, WRITE_OPTIONS(.metadata_count = 1)), EINVAL, "NULL");
    assert_fails(save_each(NULL, 0, WRITE_OPTIONS(.metadata = not_text, .metadata_count = 1)),
                 EINVAL, "UTF-8");
    assert_fails(ferry_checkpoint_write(NULL, NULL, NULL, 0, NULL), EINVAL, "path is NULL");
    assert_fails(ferry_checkpoint_write(NULL, "saved", NULL, 1, NULL), EINVAL, "tensors is NULL");
    assert_fails(ferry_checkpoint_writer_close(NULL), EINVAL, "writer is NULL");
    assert_int_equal(count_entries("."), 0);
}

static void fail_each_call(saver *save, uint64_t limit)
{
    const ferry_checkpoint_write_options *options = WRITE_OPTIONS(.max_shard_size = limit);
    const holdings before = held_now();
    ferry_engine *engine = make_engine(
        OPTIONS(.backend = "threads", .threads = 1, .queue_depth = 4, .staging_bytes = MIB));
    unsigned kept_old = 0;
    for (unsigned skipped = 0, was_reached = true; was_reached; skipped++) {
        assert_ok(save_whole(engine, 0, options));
        assert_int_equal(count_entries(limit ? "saved" : "."), limit ? 3 : 1);
        fail_call(NULL, skipped, EIO);
        const int rc = save(engine, 1, options);
        was_reached = stop_failing();
        const int edition = edition_at(engine, "saved");
        if (rc ? !was_reached || (rc != -EIO && rc != -ENOMEM) : edition != 1)
            fail_msg("call %u, %s, gave %d and edition %d", skipped, failed_call(), rc, edition);
        kept_old += edition == 0;
    }
    assert_true(kept_old >= 10);
    ferry_engine_free(engine);
    const holdings after = held_now();
    assert_int_equal(after.blocks, before.blocks);
    assert_int_equal(after.mapped_bytes, before.mapped_bytes);
}

static void each_call_may_fail(void **state)
{
    (void)state;
    skip_syncs(true);
    fail_each_call(save_whole, 0);
    fail_each_call(save_each, 0);
    assert_int_equal(unlink("saved"), 0);
    fail_each_call(save_each, TWO_SHARDS);
    skip_syncs(false);
}

int main(void)
{
    editions[0] = random_bytes(LARGE + 2, 1);
    editions[1] = random_bytes(LARGE + 2, 2);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(files_and_shards_come_back_with_their_metadata),
        SCRATCH_TEST(strided_memory_is_saved_in_row_major_order),
        SCRATCH_TEST(a_refused_call_adds_nothing_and_the_writer_goes_on),
        SCRATCH_TEST(bad_options_are_refused),
        SCRATCH_TEST(each_call_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
