/* Reading a checkpoint into GPU memory, against the simulated driver. */
#include "support/forged_model.h"
#include "support/gpu.h"

static ferry_engine *engine_with(ferry_switch gds)
{
    return make_engine(OPTIONS(.gds = gds, .direct = FERRY_ON, .threads = 2,
                               .block_size = 256 * KIB, .staging_bytes = MIB));
}

/* One call fills two GPUs and the host. The large tensor comes in two parts. */
static int read_model(ferry_checkpoint *checkpoint, bool *is_right)
{
    enum { CUT = 300001 };
    const size_t matrix_size = model_tensors[MATRIX].size, size = model_tensors[LARGE].size;
    char *matrix = random_gpu_bytes(0, matrix_size, 1), *large = random_gpu_bytes(1, size, 2);
    char bias[6];
    const ferry_tensor_part parts[] = {{LARGE, {large + CUT, size - CUT, CUT, ON_GPU(NULL)}},
                                       {MATRIX, {matrix, matrix_size, 0, ON_GPU(NULL)}},
                                       {BIAS, {bias, sizeof bias, 0, NULL}},
                                       {LARGE, {large, CUT, 0, ON_GPU(NULL)}}};
    const int rc = read_parts(checkpoint, parts, COUNT_OF(parts));
    *is_right = rc == 0 && gpu_holds(matrix, model_bytes(MATRIX), matrix_size) &&
                gpu_holds(large, model_bytes(LARGE), size) &&
                memcmp(bias, model_bytes(BIAS), sizeof bias) == 0;
    fake_gpu_free(matrix);
    fake_gpu_free(large);
    return rc;
}

static void tensors_reach_the_gpu_checked(void **state)
{
    (void)state;
    forge_folder();
    ferry_engine *engine = engine_with(FERRY_DEFAULT);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
    bool is_right;
    assert_ok(read_model(checkpoint, &is_right));
    assert_true(is_right);
    assert_int_equal(stats_of(engine).gds_bytes, 0);
    flip_bit_at(SECOND_SHARD, -9);
    assert_fails(read_model(checkpoint, &is_right), EBADMSG, "tensor 'large' is damaged");
    ferry_checkpoint_free(checkpoint);
    ferry_engine_free(engine);
}

static void unchecked_reads_can_use_gpudirect(void **state)
{
    (void)state;
    forge_folder();
    ferry_engine *engine = engine_with(FERRY_ON);
    ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", FERRY_CHECKPOINT_UNCHECKED);
    bool is_right;
    assert_ok(read_model(checkpoint, &is_right));
    assert_true(is_right);
    assert_true(stats_of(engine).gds_bytes > 500 * KIB);
    ferry_checkpoint_free(checkpoint);
    ferry_engine_free(engine);
}

static void no_failure_of_the_driver_gives_a_wrong_success(void **state)
{
    (void)state;
    forge_folder();
    unsigned failures = 0;
    for (unsigned skipped = 0, was_reached = true; was_reached; skipped++) {
        ferry_engine *engine = engine_with(FERRY_OFF);
        ferry_checkpoint *checkpoint = open_checkpoint(engine, "model", 0);
        bool is_right;
        fake_gpu_fail(NULL, skipped);
        const int rc = read_model(checkpoint, &is_right);
        was_reached = fake_gpu_stop_failing() != NULL;
        assert_true(rc == 0 ? is_right : was_reached && rc != -EBADMSG);
        failures += rc != 0;
        ferry_checkpoint_free(checkpoint);
        ferry_engine_free(engine);
    }
    assert_true(failures >= 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(tensors_reach_the_gpu_checked),
        GPU_TEST(unchecked_reads_can_use_gpudirect),
        GPU_TEST(no_failure_of_the_driver_gives_a_wrong_success),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
