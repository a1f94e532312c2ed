/* The pipeline against the scalar kernel in memory, and on a faulty device. */
#include "optim/kernels/dispatch.h"
#include "support/adamw_model.h"
#include "support/failing_calls.h"
#include "support/faulty_device.h"
#include "support/support.h"

/* With the least memory, a chunk has 65,536 elements, and the first parameter overfills the ring.
 */
static const uint64_t sizes[] = {600001, 0, 1, 17, 65536, 3, 70000, 1000};
#define PARAMETERS COUNT_OF(sizes)

typedef struct parameter {
    char *values, *gradient;
    char *expected_values;
    float *expected_state[FERRY_ADAMW_PARTS];
} parameter;

typedef struct rig {
    ferry_engine *engine;
    ferry_store *store;
    ferry_adamw *adamw;
    parameter parameters[PARAMETERS];
    ferry_adamw_update updates[PARAMETERS];
    ferry_adamw_update listed[PARAMETERS]; /* The updates of the step under way. */
    ferry_adamw_hooks hooks;
    char bounce[65536 * sizeof(float)];
} rig;

static int fetch(void *context, size_t update, uint64_t first, size_t count, void **values,
                 const void **gradient)
{
    rig *r = context;
    const ferry_adamw_update *listed = &r->listed[update];
    const parameter *p = &r->parameters[listed->parameter];
    const size_t size = ferry_float_size(listed->value_type);
    *values = memcpy(r->bounce, p->values + first * size, count * size);
    *gradient = p->gradient + first * ferry_float_size(listed->gradient_type);
    return 0;
}

static int commit(void *context, size_t update, uint64_t first, size_t count)
{
    rig *r = context;
    const size_t size = ferry_float_size(r->listed[update].value_type);
    memcpy(r->parameters[r->listed[update].parameter].values + first * size, r->bounce,
           count * size);
    return 0;
}

static rig *make_rig(ferry_engine *engine)
{
    rig *r = calloc(1, sizeof *r);
    r->engine = engine;
    r->hooks = (ferry_adamw_hooks){sizeof r->hooks, r, NULL, fetch, commit};
    assert_ok(ferry_store_create(engine, (const char *[]){"."}, 1, NULL, &r->store));
    const ferry_adamw_options options = {sizeof options, .memory_limit = 1, .threads = 3};
    assert_ok(ferry_adamw_create(r->store, &options, &r->adamw));
    assert_int_equal(ferry_adamw_chunk_elements(r->adamw), 65536);
    assert_ok(ferry_adamw_add(r->adamw, sizes, 6, FERRY_FLOAT32, 0));
    assert_ok(ferry_adamw_add(r->adamw, sizes + 6, PARAMETERS - 6, FERRY_BFLOAT16, 0));
    for (size_t i = 0; i < PARAMETERS; i++) {
        parameter *p = &r->parameters[i];
        p->values = random_numbers(sizes[i], i + 1);
        p->expected_values = random_numbers(sizes[i], i + 1);
        p->gradient = random_numbers(sizes[i], i + 100);
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            p->expected_state[part] = calloc(sizes[i] + 1, sizeof(float));
        r->updates[i] = (ferry_adamw_update){.struct_size = sizeof(ferry_adamw_update),
                                             .parameter = i,
                                             .step = 1,
                                             .values = p->values,
                                             .gradient = p->gradient,
                                             .learning_rate = 0.01 * (double)(i + 1),
                                             .beta1 = 0.9,
                                             .beta2 = 0.99,
                                             .epsilon = 1e-8,
                                             .value_type = i % 3,
                                             .gradient_type = i / 2 % 3,
                                             .flags = i % 2 ? FERRY_ADAMW_AMSGRAD : 0};
    }
    return r;
}

static void free_rig(rig *r)
{
    ferry_adamw_free(r->adamw);
    ferry_store_free(r->store);
    ferry_engine_free(r->engine);
    for (parameter *p = r->parameters; p < r->parameters + PARAMETERS; p++) {
        free(p->values);
        free(p->gradient);
        free(p->expected_values);
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            free(p->expected_state[part]);
    }
    free(r);
}

static void step_in_memory(rig *r, size_t i)
{
    ferry_adamw_update *update = &r->updates[i];
    parameter *p = &r->parameters[i];
    update_in_memory(update, sizes[i], p->expected_values, p->gradient, p->expected_state);
    update->step++;
}

/* Step the parameters of one bit set, last first. Those of the other go through the hooks. */
static int step(rig *r, unsigned chosen, unsigned hooked)
{
    size_t count = 0;
    for (size_t i = PARAMETERS; i-- > 0;) {
        if (!(chosen >> i & 1))
            continue;
        r->listed[count] = r->updates[i];
        if (hooked >> i & 1)
            r->listed[count].gradient = r->listed[count].values = NULL;
        count++;
    }
    int rc = ferry_adamw_step(r->adamw, r->listed, count, &r->hooks);
    for (size_t i = 0; rc == 0 && i < count; i++)
        step_in_memory(r, r->listed[i].parameter);
    return rc;
}

static void assert_as_in_memory(rig *r)
{
    for (size_t i = 0; i < PARAMETERS; i++) {
        const parameter *p = &r->parameters[i];
        const size_t size = sizes[i] * sizeof(float);
        assert_true(memcmp(p->values, p->expected_values, size) == 0);
        float *state = malloc(size + 1);
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++) {
            const uint64_t cut = sizes[i] / 3;
            const ferry_adamw_range ranges[] = {{state + cut, cut, sizes[i] - cut, i, part, 0},
                                                {state, 0, cut, i, part, 0}};
            assert_ok(ferry_adamw_read(r->adamw, ranges, 2, NULL));
            assert_true(memcmp((char *)state, (char *)p->expected_state[part], size) == 0);
        }
        free(state);
    }
}

/* Put back what the model holds, as a program does after a failure. */
static void restore(rig *r)
{
    assert_ok(ferry_adamw_reset(r->adamw));
    ferry_adamw_range ranges[PARAMETERS * FERRY_ADAMW_PARTS];
    for (size_t i = 0; i < PARAMETERS; i++) {
        parameter *p = &r->parameters[i];
        memcpy(p->values, p->expected_values, sizes[i] * sizeof(float));
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            ranges[i * FERRY_ADAMW_PARTS + part] =
                (ferry_adamw_range){p->expected_state[part], 0, sizes[i], i, part, 0};
    }
    assert_ok(ferry_adamw_write(r->adamw, ranges, COUNT_OF(ranges), NULL));
}

enum { ALL = 0xff };

static void steps_match_those_in_memory_on_an_erratic_device(void **state)
{
    (void)state;
    rig *r = make_rig(make_faulty_engine(NULL, 1));
    device.is_erratic = true;
    assert_ok(step(r, ALL, 0));
    assert_ok(step(r, 0, 0));
    assert_ok(step(r, ALL, ALL));
    uint64_t seed = 1;
    for (int round = 0; round < 4; round++)
        assert_ok(step(r, random_below(&seed, ALL), random_below(&seed, ALL)));
    assert_as_in_memory(r);
    free_rig(r);
}

static void forgetting_clears_only_its_own_parameter(void **state)
{
    (void)state;
    rig *r = make_rig(make_engine(NULL));
    assert_ok(step(r, ALL, 0));
    r->updates[3].flags |= FERRY_ADAMW_FORGET;
    for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
        memset(r->parameters[3].expected_state[part], 0, sizes[3] * sizeof(float));
    assert_ok(step(r, ALL, 0));
    assert_as_in_memory(r);
    free_rig(r);
}

static void assert_refuses_until_restored(rig *r)
{
    assert_fails(step(r, ALL, 0), ENOTRECOVERABLE, "half updated");
    assert_fails(ferry_adamw_read(r->adamw, NULL, 0, NULL), ENOTRECOVERABLE, "half updated");
    restore(r);
    assert_ok(step(r, ALL, 0));
    assert_as_in_memory(r);
}

static void a_failed_transfer_ends_the_step_and_all_later_ones(void **state)
{
    (void)state;
    for (int writing = 0; writing < 2; writing++) {
        rig *r = make_rig(make_faulty_engine(NULL, 2));
        assert_ok(step(r, ALL, 0));
        device.error_offset = MIB;
        *(writing ? &device.write_error : &device.read_error) = -EIO;
        assert_fails(step(r, ALL, 0), EIO, "Input/output error");
        device.write_error = device.read_error = 0;
        assert_refuses_until_restored(r);
        free_rig(r);
    }
}

static int stop_once_stalled(void *context)
{
    const rig *r = context;
    assert_fails(ferry_adamw_reset(r->adamw), EBUSY, "another call");
    return device.queued ? -EINTR : 0;
}

static void the_poll_hook_stops_a_step_on_a_stalled_device(void **state)
{
    (void)state;
    rig *r = make_rig(make_faulty_engine(NULL, 3));
    assert_ok(step(r, ALL, 0));
    device.is_stalled = true;
    r->hooks.poll = stop_once_stalled;
    assert_fails(step(r, ALL, 0), EINTR, "poll hook");
    r->hooks.poll = NULL;
    device.is_stalled = false;
    assert_refuses_until_restored(r);
    free_rig(r);
}

static void a_failed_allocation_is_reported_and_never_spoils_a_result(void **state)
{
    (void)state;
    rig *r = make_rig(make_engine(NULL));
    const unsigned small = 0xac;
    bool was_reached = true;
    for (unsigned skipped = 0; was_reached; skipped += 1 + skipped / 4) {
        fail_call(NULL, skipped, ENOMEM);
        int rc = step(r, small, 0);
        was_reached = stop_failing();
        assert_true(rc == 0 || rc == -ENOMEM);
        if (ferry_adamw_read(r->adamw, NULL, 0, NULL) < 0)
            restore(r);
    }
    assert_as_in_memory(r);
    free_rig(r);
}

#define assert_rejects(field, value, words)                                                        \
    do {                                                                                           \
        const ferry_adamw_update sound = r->updates[2];                                            \
        r->updates[2].field = (value);                                                             \
        assert_fails(step(r, ALL, 0), EINVAL, words);                                              \
        r->updates[2] = sound;                                                                     \
    } while (0)

static void bad_arguments_change_nothing(void **state)
{
    (void)state;
    rig *r = make_rig(make_engine(NULL));
    assert_rejects(parameter, PARAMETERS, "no parameter 8");
    assert_rejects(parameter, 3, "parameter 3 is listed twice");
    assert_rejects(step, 0, "from 1");
    assert_rejects(beta2, 1, "beta2");
    assert_rejects(learning_rate, __builtin_nan(""), "learning rate");
    assert_rejects(gradient, NULL, "needs both");
    assert_rejects(gradient_type, 3, "ferry_float_type");
    assert_rejects(flags, 8, "flags");
    assert_rejects(struct_size, 0, "struct_size");
    r->hooks.fetch = NULL;
    assert_fails(step(r, ALL, 1), EINVAL, "hooks");

    float value = 0;
    assert_fails(ferry_adamw_write(r->adamw, &(ferry_adamw_range){&value, 17, 1, 3, 0, 0}, 1, NULL),
                 EINVAL, "has 17 elements");
    assert_fails(ferry_adamw_read(r->adamw, &(ferry_adamw_range){&value, 0, 1, 3, 4, 0}, 1, NULL),
                 EINVAL, "unknown part");
    assert_fails(ferry_adamw_add(r->adamw, &(uint64_t){UINT64_MAX}, 1, 0, 0), EINVAL, "2^48");
    assert_fails(ferry_adamw_add(r->adamw, &(uint64_t){1ULL << 47}, 1, 0, 0), ENOSPC, "bytes");
    assert_fails(ferry_adamw_step(NULL, NULL, 0, NULL), EINVAL, "NULL");

    assert_ok(step(r, ALL, 0));
    assert_as_in_memory(r);
    free_rig(r);
}

static ferry_store_stats usage_of(ferry_store *store)
{
    ferry_store_stats stats = {.struct_size = sizeof stats};
    assert_ok(ferry_store_get_stats(store, &stats));
    return stats;
}

static void optimizers_share_a_store_and_give_their_space_back(void **state)
{
    (void)state;
    rig *r = make_rig(make_engine(NULL));
    assert_ok(step(r, ALL, 0));
    const ferry_store_stats alone = usage_of(r->store);

    ferry_adamw *other;
    assert_ok(ferry_adamw_create(r->store, NULL, &other));
    assert_ok(ferry_adamw_add(other, &(uint64_t){4 << 20}, 1, FERRY_FLOAT32, 0));
    assert_true(usage_of(r->store).disk_bytes >= (32 << 20) + 8 * sizes[0]);
    float value = 7;
    const ferry_adamw_range first = {&value, 0, 1, 0, FERRY_ADAMW_EXP_AVG, 0};
    assert_ok(ferry_adamw_write(other, &first, 1, NULL));
    assert_ok(step(r, ALL, 0));
    value = 0;
    assert_ok(ferry_adamw_read(other, &first, 1, NULL));
    assert_true(value == 7);

    ferry_adamw_free(other);
    assert_int_equal(usage_of(r->store).live_bytes, alone.live_bytes);
    assert_true(usage_of(r->store).disk_bytes < 2 * alone.disk_bytes);
    assert_as_in_memory(r);
    free_rig(r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(steps_match_those_in_memory_on_an_erratic_device),
        SCRATCH_TEST(forgetting_clears_only_its_own_parameter),
        SCRATCH_TEST(a_failed_transfer_ends_the_step_and_all_later_ones),
        SCRATCH_TEST(the_poll_hook_stops_a_step_on_a_stalled_device),
        SCRATCH_TEST(a_failed_allocation_is_reported_and_never_spoils_a_result),
        SCRATCH_TEST(bad_arguments_change_nothing),
        SCRATCH_TEST(optimizers_share_a_store_and_give_their_space_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
