/* Opening checkpoints, listing them, and reading their tensors into host memory. */
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/forged_model.h"
#include "support/support.h"

static char *found; /* Room for the whole model. */

static char *place_of(size_t tensor)
{
    return found + (model_bytes(tensor) - model_bytes(0));
}

static ferry_tensor_part part_of(size_t tensor, size_t offset, size_t size)
{
    return (ferry_tensor_part){tensor, {place_of(tensor) + offset, size, offset, NULL}};
}

static ferry_tensor_part all_of(size_t tensor)
{
    return part_of(tensor, 0, model_tensors[tensor].size);
}

static size_t model_size(void)
{
    return (size_t)(model_bytes(MODEL_TENSORS) - model_bytes(0));
}

static int start_all(ferry_checkpoint *checkpoint, ferry_request **request)
{
    memset(found, 0, model_size());
    const ferry_tensor_part parts[] = {all_of(STEP), all_of(MATRIX), all_of(LARGE), all_of(NOTHING),
                                       all_of(BIAS)};
    return ferry_checkpoint_read(checkpoint, parts, COUNT_OF(parts), request);
}

static int read_all(ferry_checkpoint *checkpoint)
{
    ferry_request *request;
    const int rc = start_all(checkpoint, &request);
    return rc < 0 ? rc : finish(request);
}

static ferry_checkpoint_info info_of(const ferry_checkpoint *checkpoint)
{
    ferry_checkpoint_info info = {.struct_size = sizeof info};
    assert_ok(ferry_checkpoint_get_info(checkpoint, &info));
    return info;
}

static ferry_tensor_info tensor_of(const ferry_checkpoint *checkpoint, size_t number)
{
    ferry_tensor_info tensor = {.struct_size = sizeof tensor};
    assert_ok(ferry_checkpoint_get_tensor(checkpoint, number, &tensor));
    return tensor;
}

static ferry_engine *engine;

static int enter(void **state)
{
    const int rc = enter_scratch(state);
    engine = make_engine(OPTIONS(.threads = 2, .block_size = 64 * KIB, .staging_bytes = MIB));
    forge_folder();
    return rc;
}

static int leave(void **state)
{
    ferry_engine_free(engine);
    return leave_scratch(state);
}

static void assert_refused(const char *path, int error, ferry_error_kind kind, const char *words)
{
    ferry_checkpoint *checkpoint = (ferry_checkpoint *)found;
    assert_fails(ferry_checkpoint_open(engine, path, 0, &checkpoint), error, words);
    assert_int_equal(ferry_last_error()->kind, kind);
    assert_null(checkpoint);
}

static void a_file_an_index_and_a_folder_give_the_same_model(void **state)
{
    (void)state;
    forge_file("ours", 0, MODEL_TENSORS, true);
    forge_file("theirs", 0, MODEL_TENSORS, false);
    const char *const paths[] = {"ours", "theirs", FORGED_INDEX, "model", "model/"};
    for (size_t n = 0; n < COUNT_OF(paths); n++) {
        ferry_checkpoint *checkpoint = open_checkpoint(engine, paths[n], 0);
        const ferry_checkpoint_info info = info_of(checkpoint);
        assert_int_equal(info.files, n < 2 ? 1 : 2);
        assert_int_equal(info.tensors, MODEL_TENSORS);
        assert_int_equal(info.absent_tensors, 0);
        assert_int_equal(info.metadata_count, 1);
        assert_string_equal(info.metadata[0].key.data, "from");
        assert_string_equal(info.metadata[0].value.data, n < 2 ? paths[n] : FIRST_SHARD);

        for (size_t i = 0, number; i < MODEL_TENSORS; i++) {
            const ferry_tensor_info tensor = tensor_of(checkpoint, i);
            assert_string_equal(tensor.name.data, model_tensors[i].name);
            assert_string_equal(tensor.dtype, model_tensors[i].dtype);
            assert_int_equal(tensor.size, model_tensors[i].size);
            assert_string_equal(tensor.path, n < 2       ? paths[n]
                                             : i < LARGE ? FIRST_SHARD
                                                         : SECOND_SHARD);
            assert_int_equal(tensor.has_checksum, n != 1);
            assert_true(n == 1 || tensor.checksum == ferry_crc32(0, model_bytes(i), tensor.size));
            assert_ok(
                ferry_read_file(engine, tensor.path, found, tensor.size, tensor.offset, NULL));
            assert_true(memcmp(found, model_bytes(i), tensor.size) == 0);
            assert_ok(ferry_checkpoint_find(checkpoint, model_tensors[i].name, &number));
            assert_int_equal(number, i);
        }
        const ferry_tensor_info matrix = tensor_of(checkpoint, MATRIX);
        assert_int_equal(matrix.dimensions, 2);
        assert_memory_equal(matrix.shape, ((int64_t[]){ROWS, COLUMNS}), 2 * sizeof(int64_t));
        assert_int_equal(tensor_of(checkpoint, STEP).dimensions, 0);

        assert_ok(read_all(checkpoint));
        assert_memory_equal(found, model_bytes(0), model_size());
        assert_ok(ferry_checkpoint_verify(checkpoint));
        ferry_checkpoint_free(checkpoint);
    }
}

static void put_header(const char *path, const char *header)
{
    char file[256];
    const uint64_t length = (uint64_t)snprintf(file + 8, sizeof file - 8, "%s", header);
    memcpy(file, &length, 8);
    put_cold_file(path, file, 8 + length);
}

static void no_metadata_differs_from_empty_metadata_and_text_may_hold_nuls(void **state)
{
    (void)state;
    const char *const headers[] = {"{}", "{\"__metadata__\":null}", "{\"__metadata__\":{}}",
                                   "{\"__metadata__\":{\"a\\u0000b\":\"\\ud83d\\ude00\"}}"};
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        put_header("file", headers[i]);
        ferry_checkpoint *checkpoint = open_checkpoint(engine, "file", 0);
        const ferry_checkpoint_info info = info_of(checkpoint);
        assert_int_equal(info.metadata != NULL, i >= 2);
        assert_int_equal(info.metadata_count, i == 3);
        if (i == 3 && info.metadata) {
            assert_int_equal(info.metadata->key.size, 3);
            assert_memory_equal(info.metadata->key.data, "a\0b", 4);
            assert_string_equal(info.metadata->value.data, "\xF0\x9F\x98\x80");
        }
        assert_ok(read_parts(checkpoint, NULL, 0));
        assert_ok(ferry_checkpoint_verify(checkpoint));
        ferry_checkpoint_free(checkpoint);
    }
}

static void random_parts_get_their_bytes_and_touch_no_others(void **state)
{
    (void)state;
    uint64_t seed = 1;
    char *expected = random_bytes(model_size(), 0);
    for (const char *const *backend = real_backends(); *backend; backend++) {
        ferry_engine *own = make_engine(OPTIONS(.backend = *backend, .staging_bytes = MIB));
        ferry_checkpoint *checkpoint = open_checkpoint(own, "model", 0);
        for (int round = 0; round < 10; round++) {
            memset(found, 0, model_size());
            memset(expected, 0, model_size());
            ferry_tensor_part parts[4 * MODEL_TENSORS];
            size_t count = 0;
            for (size_t tensor = 0; tensor < MODEL_TENSORS; tensor++) {
                for (size_t left = model_tensors[tensor].size, cuts = 4; cuts--;) {
                    const size_t start = cuts ? random_below(&seed, left + 1) : 0;
                    if (random_below(&seed, 4)) {
                        const size_t at = (size_t)(place_of(tensor) - found) + start;
                        parts[count++] = part_of(tensor, start, left - start);
                        memcpy(expected + at, model_bytes(0) + at, left - start);
                    }
                    left = start;
                }
            }
            assert_ok(read_parts(checkpoint, parts, count));
            assert_memory_equal(found, expected, model_size());
        }
        ferry_checkpoint_free(checkpoint);
        ferry_engine_free(own);
    }
    free(expected);
}

static void a_tensor_can_go_into_strided_memory_and_is_still_checked(void **state)
{
    (void)state;
    static uint32_t transposed[COLUMNS][ROWS], expected[ROWS][COLUMNS];
    const ferry_layout layout = {.struct_size = sizeof layout,
                                 .item_size = 4,
                                 .dimensions = 2,
                                 .shape = (int64_t[]){ROWS, COLUMNS},
                                 .strides = (int64_t[]){4, sizeof *transposed}};
    const ferry_tensor_part part = {MATRIX, {transposed, sizeof transposed, 0, &layout}};
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    assert_ok(read_parts(checkpoint, &part, 1));
    memcpy(expected, model_bytes(MATRIX), sizeof expected);
    for (size_t i = 0; i < sizeof expected / 4; i++)
        assert_int_equal(transposed[i % COLUMNS][i / COLUMNS], expected[i / COLUMNS][i % COLUMNS]);
    flip_bit_at(FIRST_SHARD, -1);
    assert_fails(read_parts(checkpoint, &part, 1), EBADMSG, "tensor 'matrix' is damaged");
    ferry_checkpoint_free(checkpoint);
}

static void a_tensor_is_checked_whenever_one_call_reads_all_of_it(void **state)
{
    (void)state;
    const size_t size = model_tensors[LARGE].size;
    flip_bit_at(SECOND_SHARD, -9);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    assert_fails(read_all(checkpoint), EBADMSG, SECOND_SHARD);
    assert_int_equal(ferry_last_error()->kind, FERRY_ERROR_CHECKSUM);
    assert_int_equal(ferry_last_error()->offset, tensor_of(checkpoint, LARGE).offset);
    place_of(LARGE)[size - 1] ^= 1;
    assert_memory_equal(found, model_bytes(0), model_size());

    const ferry_tensor_part parts[] = {part_of(LARGE, 5000, size - 5000), all_of(STEP),
                                       part_of(LARGE, 1, 4999), part_of(LARGE, 7, 0),
                                       part_of(LARGE, 0, 1)};
    assert_fails(read_parts(checkpoint, parts, 5), EBADMSG, "tensor 'large' is damaged: it");
    assert_ok(read_parts(checkpoint, parts, 4));
    assert_fails(ferry_checkpoint_verify(checkpoint), EBADMSG, "tensor 'large' is damaged: it");
    flip_bit_at(SECOND_SHARD, -1);
    assert_fails(read_all(checkpoint), EBADMSG, "'large' is damaged (and so are 1 more)");
    ferry_checkpoint_free(checkpoint);

    checkpoint = open_checkpoint(engine, "model", FERRY_CHECKPOINT_UNCHECKED);
    assert_false(tensor_of(checkpoint, LARGE).has_checksum);
    assert_ok(read_all(checkpoint));
    ferry_checkpoint_free(checkpoint);
}

static void no_changed_byte_of_a_checksummed_header_goes_unnoticed(void **state)
{
    (void)state;
    ferry_checkpoint *checkpoint = open_checkpoint(engine, FIRST_SHARD, 0);
    const int64_t end = (int64_t)tensor_of(checkpoint, 0).offset;
    ferry_checkpoint_free(checkpoint);
    for (int64_t at = 0; at < end; at += at < 100 || at > end - 30 ? 1 : 13) {
        flip_bit_at(FIRST_SHARD, at);
        assert_fails(ferry_checkpoint_open(engine, "model", 0, &checkpoint), EBADMSG, FIRST_SHARD);
        flip_bit_at(FIRST_SHARD, at);
    }
    flip_bit_at(FIRST_SHARD, 8 + sizeof "{\"__metadata__\":{\"tensor");
    assert_refused("model", EBADMSG, FERRY_ERROR_CHECKSUM, "its checksum key");
    ferry_checkpoint_free(open_checkpoint(engine, "model", FERRY_CHECKPOINT_UNCHECKED));
}

static void an_index_may_list_a_tied_weight_but_no_wrong_or_missing_shard(void **state)
{
    (void)state;
    for (uint64_t lacking = 0; lacking < 2; lacking++) {
        size_t number;
        forge_index(",\"tied\":\"a.safetensors\"", model_size() + lacking);
        ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
        assert_int_equal(info_of(checkpoint).tensors, MODEL_TENSORS);
        assert_int_equal(info_of(checkpoint).absent_tensors, 1);
        assert_fails(ferry_checkpoint_find(checkpoint, "tied", &number), ENOENT, "'tied'");
        assert_ok(read_all(checkpoint));
        assert_fails(ferry_checkpoint_verify(checkpoint), lacking ? EBADMSG : 0,
                     "'tied' is not in");
        ferry_checkpoint_free(checkpoint);
    }
    forge_index(",\"x\":\"c.safetensors\"", 0);
    assert_refused("model", ENOENT, FERRY_ERROR_FORMAT, "names a missing shard");
    forge_index(",\"x\":\"../model/a.safetensors\"", 0);
    assert_refused("model", EBADMSG, FERRY_ERROR_FORMAT, "not a file in the index's folder");
    forge_index("", 0);
    forge_file(FIRST_SHARD, 0, STEP, true);
    forge_file(SECOND_SHARD, STEP, MODEL_TENSORS, true);
    assert_refused("model", EBADMSG, FERRY_ERROR_FORMAT, "'large' is not in " SECOND_SHARD);
}

static void the_index_decides_between_copies(void **state)
{
    (void)state;
    forge_file(FIRST_SHARD, 0, MODEL_TENSORS, false);
    flip_bit_at(FIRST_SHARD, -1);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    assert_int_equal(info_of(checkpoint).tensors, MODEL_TENSORS);
    assert_ok(read_all(checkpoint));
    assert_memory_equal(found, model_bytes(0), model_size());
    ferry_checkpoint_free(checkpoint);
}

static void a_folder_gives_its_one_model_or_says_why_not(void **state)
{
    (void)state;
    assert_refused("absent", ENOENT, FERRY_ERROR_SYSTEM, "absent");
    assert_refused(".", ENOENT, FERRY_ERROR_SYSTEM, "No safetensors file");
    forge_file("x-00001-of-00002.safetensors", 0, 1, false);
    assert_refused(".", EBADMSG, FERRY_ERROR_FORMAT, "only 1 of the 2 shards");
    assert_int_equal(unlink(FORGED_INDEX), 0);
    assert_refused("model", EBADMSG, FERRY_ERROR_FORMAT, "['a.safetensors', 'b.safetensors']");
    forge_file("model/model.safetensors", 0, 1, false);
    forge_index("", 0);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    assert_int_equal(info_of(checkpoint).tensors, 1);
    ferry_checkpoint_free(checkpoint);
    put_cold_file("zip", "PK\x03\x04 and so on", 14);
    assert_refused("zip", EBADMSG, FERRY_ERROR_FORMAT, "a zip archive");
    assert_int_equal(truncate(SECOND_SHARD, 5000), 0);
    assert_refused(FORGED_INDEX, EBADMSG, FERRY_ERROR_FORMAT, "truncated");
}

static void wrong_arguments_are_refused_and_start_nothing(void **state)
{
    (void)state;
    ferry_checkpoint *checkpoint;
    ferry_request *request;
    ferry_tensor_info tensor = {.struct_size = sizeof tensor};
    assert_fails(ferry_checkpoint_open(engine, NULL, 0, &checkpoint), EINVAL, "path");
    assert_fails(ferry_checkpoint_open(engine, "model", 0, NULL), EINVAL, "checkpoint");
    assert_fails(ferry_checkpoint_open(engine, "model", 64, &checkpoint), EINVAL, "flags");
    assert_fails(ferry_checkpoint_verify(NULL), EINVAL, "checkpoint");
    ferry_checkpoint_free(NULL);

    checkpoint = open_checkpoint(engine, "model", 0);
    assert_fails(ferry_checkpoint_get_info(checkpoint, NULL), EINVAL, "");
    assert_fails(ferry_checkpoint_get_tensor(checkpoint, MODEL_TENSORS, &tensor), EINVAL,
                 "among 5");
    assert_fails(ferry_checkpoint_find(checkpoint, "bias", NULL), EINVAL, "tensor");
    assert_fails(ferry_checkpoint_read(checkpoint, NULL, 1, &request), EINVAL, "parts");
    assert_fails(ferry_checkpoint_read(checkpoint, NULL, 0, NULL), EINVAL, "request");
    memset(found, 0, model_size());
    const ferry_tensor_part wrong[] = {{BIAS, {found, 7, 0, NULL}},
                                       {BIAS, {found, 0, 7, NULL}},
                                       {BIAS, {found, SIZE_MAX, 2, NULL}},
                                       {BIAS, {NULL, 6, 0, NULL}},
                                       {MODEL_TENSORS, {found, 0, 0, NULL}}};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        const ferry_tensor_part parts[] = {all_of(STEP), wrong[i]};
        assert_fails(ferry_checkpoint_read(checkpoint, parts, 2, &request), EINVAL, "");
        assert_null(request);
    }
    assert_memory_equal(place_of(STEP), &(uint64_t){0}, 8);

    const ferry_tensor_part later[] = {all_of(MATRIX), {STEP, {NULL, 8, 0, NULL}}};
    assert_fails(read_parts(checkpoint, later, 2), EINVAL, SECOND_SHARD);
    assert_ok(read_all(checkpoint));
    ferry_checkpoint_free(checkpoint);
}

static void a_replaced_file_is_not_seen_and_a_truncated_one_is_reported(void **state)
{
    (void)state;
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    assert_ok(ferry_write_file(engine, FIRST_SHARD, "new", 3, 0, NULL));
    assert_ok(read_all(checkpoint));
    assert_memory_equal(found, model_bytes(0), model_size());
    assert_int_equal(truncate(SECOND_SHARD, 5000), 0);
    assert_fails(read_all(checkpoint), ENODATA, SECOND_SHARD);
    assert_fails(ferry_checkpoint_verify(checkpoint), ENODATA, SECOND_SHARD);
    ferry_checkpoint_free(checkpoint);
}

static void replace_the_index(void)
{
    assert_int_equal(unlink(FORGED_INDEX), 0);
    forge_index("", 1000);
}

/* The first stat finds the index, and the second a shard. */
static void replace_it_at_the_next_stat(void)
{
    precede_call("stat", replace_the_index);
}

static void a_model_that_is_replaced_while_it_is_opened_is_refused(void **state)
{
    (void)state;
    ferry_checkpoint *checkpoint;
    precede_call("stat", replace_it_at_the_next_stat);
    assert_int_equal(ferry_checkpoint_open(engine, FORGED_INDEX, 0, &checkpoint), -ESTALE);
}

static void a_request_outlives_its_checkpoint(void **state)
{
    (void)state;
    flip_bit_at(SECOND_SHARD, -1);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    ferry_request *kept, *dropped;
    assert_ok(start_all(checkpoint, &kept));
    static char other[8];
    assert_ok(ferry_checkpoint_read(checkpoint, &(ferry_tensor_part){STEP, {other, 8, 0, NULL}}, 1,
                                    &dropped));
    ferry_request_free(dropped);
    ferry_checkpoint_free(checkpoint);
    assert_memory_equal(found, model_bytes(0), model_size() - 1);
    assert_fails(finish(kept), EBADMSG, "tensor 'step' is damaged");
}

static void a_device_that_lies_fails_or_stalls_gives_no_wrong_success(void **state)
{
    (void)state;
    ferry_engine *faulty = make_faulty_engine(
        OPTIONS(.direct = FERRY_ON, .threads = 1, .queue_depth = 2, .block_size = 64 * KIB), 3);
    device.is_erratic = true;
    ferry_checkpoint *checkpoint = open_checkpoint(faulty, "model", 0);
    assert_ok(read_all(checkpoint));
    assert_memory_equal(found, model_bytes(0), model_size());
    device.is_erratic = false;

    const ferry_tensor_part step = all_of(STEP), large = all_of(LARGE);
    ferry_request *request;
    device.corrupts = true;
    assert_fails(read_parts(checkpoint, &large, 1), EBADMSG, "tensor 'large' is damaged");
    device.corrupts = false;
    device.error_offset = 400000;
    device.read_error = -EIO;
    assert_fails(read_all(checkpoint), EIO, SECOND_SHARD);
    assert_fails(ferry_checkpoint_verify(checkpoint), EIO, SECOND_SHARD);
    assert_ok(read_parts(checkpoint, &step, 1));
    device.read_error = 0;

    device.is_stalled = true;
    assert_ok(ferry_checkpoint_read(checkpoint, &large, 1, &request));
    await_queued(2);
    assert_fails(ferry_request_wait(request, MILLISECOND_NS), ETIMEDOUT, "");
    ferry_request_cancel(request);
    device.is_stalled = false;
    assert_fails(finish(request), ECANCELED, "");
    assert_ok(read_all(checkpoint));
    ferry_checkpoint_free(checkpoint);
    ferry_engine_free(faulty);
}

static void *read_repeatedly(void *checkpoint)
{
    const size_t size = model_tensors[MATRIX].size;
    char *own = random_bytes(size, 0);
    bool is_right = true;
    for (int i = 0; i < 20; i++)
        is_right &=
            !read_parts(checkpoint, &(ferry_tensor_part){MATRIX, {own, size, 0, NULL}}, 1) &&
            memcmp(own, model_bytes(MATRIX), size) == 0;
    free(own);
    return is_right ? checkpoint : NULL;
}

static void threads_share_a_checkpoint(void **state)
{
    (void)state;
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, read_repeatedly, checkpoint), 0);
    assert_ok(ferry_checkpoint_verify(checkpoint));
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    ferry_checkpoint_free(checkpoint);
}

#define MODEL_TEST(test) cmocka_unit_test_setup_teardown(test, enter, leave)

int main(void)
{
    found = random_bytes(model_size(), 0);
    const struct CMUnitTest tests[] = {
        MODEL_TEST(a_file_an_index_and_a_folder_give_the_same_model),
        MODEL_TEST(no_metadata_differs_from_empty_metadata_and_text_may_hold_nuls),
        MODEL_TEST(random_parts_get_their_bytes_and_touch_no_others),
        MODEL_TEST(a_tensor_can_go_into_strided_memory_and_is_still_checked),
        MODEL_TEST(a_tensor_is_checked_whenever_one_call_reads_all_of_it),
        MODEL_TEST(no_changed_byte_of_a_checksummed_header_goes_unnoticed),
        MODEL_TEST(an_index_may_list_a_tied_weight_but_no_wrong_or_missing_shard),
        MODEL_TEST(the_index_decides_between_copies),
        MODEL_TEST(a_folder_gives_its_one_model_or_says_why_not),
        MODEL_TEST(wrong_arguments_are_refused_and_start_nothing),
        MODEL_TEST(a_replaced_file_is_not_seen_and_a_truncated_one_is_reported),
        MODEL_TEST(a_model_that_is_replaced_while_it_is_opened_is_refused),
        MODEL_TEST(a_request_outlives_its_checkpoint),
        MODEL_TEST(a_device_that_lies_fails_or_stalls_gives_no_wrong_success),
        MODEL_TEST(threads_share_a_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
