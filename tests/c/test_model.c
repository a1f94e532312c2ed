/*
 * Random overlapping requests, all in flight at once, against an array that applies them
 * one by one, in host memory and on two simulated GPUs. FERRY_TEST_SEEDS runs more seeds.
 */
#include <unistd.h>

#include "support/faulty_device.h"
#include "support/gpu.h"

enum { REQUESTS = 60, MOST_SEGMENTS = 5, LONGEST = 400 << 10, FURTHEST = 1 << 20 };

typedef struct {
    char bytes[FURTHEST + MOST_SEGMENTS * LONGEST];
    size_t size;
} model;

typedef struct {
    ferry_request *request;
    int expected_status;
    size_t count;
    ferry_segment segments[MOST_SEGMENTS];
    /* Each segment's memory with a margin, and what it should hold in the end. */
    char *memory[MOST_SEGMENTS], *expected[MOST_SEGMENTS];
    size_t memory_size[MOST_SEGMENTS];
    /* For a segment that was moved to a GPU: the copy of its memory there. */
    char *on_gpu[MOST_SEGMENTS];
    bool is_registered[MOST_SEGMENTS];
    ferry_layout layouts[MOST_SEGMENTS];
    int64_t shape[MOST_SEGMENTS][2], strides[MOST_SEGMENTS][2];
} operation;

typedef enum { HOST_ONLY, GPUS_STAGED, GPUS_DIRECT } placement;

static uint64_t random_extent(uint64_t *seed, uint64_t largest)
{
    uint64_t value =
        random_below(seed, (uint64_t[]){9, 9000, 70000, largest}[random_below(seed, 4)]);
    return random_below(seed, 3) ? value : ferry_align_down(value, FERRY_UNIT);
}

static void choose_segments(operation *op, uint64_t *seed)
{
    op->count = random_below(seed, 3) ? 1 : random_below(seed, MOST_SEGMENTS + 1);
    uint64_t offset = 0;
    for (size_t i = 0; i < op->count; i++) {
        if (i == 0 || random_below(seed, 2))
            offset = random_extent(seed, FURTHEST);
        const size_t size = random_extent(seed, LONGEST);
        const size_t shift = random_below(seed, 2) ? offset % FERRY_UNIT : random_below(seed, 99);
        const uint64_t contents = random_below(seed, UINT64_MAX);
        op->memory_size[i] = shift + size + 16;
        op->memory[i] = random_bytes(op->memory_size[i], contents);
        op->expected[i] = random_bytes(op->memory_size[i], contents);
        op->segments[i] = (ferry_segment){op->memory[i] + shift, size, offset, NULL};
        offset += size;
    }
}

/* Turns the rows of some memory upside down, which a negative stride undoes. */
static void reverse_rows(char *data, size_t rows, size_t row_size)
{
    char *copy = random_bytes(rows * row_size, 0);
    memcpy(copy, data, rows * row_size);
    for (size_t row = 0; row < rows; row++)
        memcpy(data + row * row_size, copy + (rows - 1 - row) * row_size, row_size);
    free(copy);
}

static void move_to_gpu(operation *op, size_t i, uint64_t *seed)
{
    ferry_segment *segment = &op->segments[i];
    size_t start = (size_t)((char *)segment->data - op->memory[i]);
    op->layouts[i] = *ON_GPU(NULL);
    const size_t rows = 2 + random_below(seed, 3), row_size = segment->size / rows;
    if (row_size && segment->size % rows == 0 && random_below(seed, 4) == 0) {
        reverse_rows(op->memory[i] + start, rows, row_size);
        reverse_rows(op->expected[i] + start, rows, row_size);
        start += segment->size - row_size;
        memcpy(op->shape[i], (int64_t[]){(int64_t)rows, (int64_t)row_size}, sizeof op->shape[i]);
        memcpy(op->strides[i], (int64_t[]){-(int64_t)row_size, 1}, sizeof op->strides[i]);
        op->layouts[i] = *ON_GPU(NULL, .item_size = 1, .dimensions = 2, .shape = op->shape[i],
                                 .strides = op->strides[i]);
    }
    const int gpu = (int)random_below(seed, 2);
    op->on_gpu[i] = fake_gpu_alloc(gpu, op->memory_size[i], random_below(seed, 10) == 0);
    memcpy(fake_gpu_peek(op->on_gpu[i]), op->memory[i], op->memory_size[i]);
    op->is_registered[i] = random_below(seed, 2);
    if (op->is_registered[i])
        assert_ok(ferry_gpu_register(op->on_gpu[i], op->memory_size[i]));
    segment->data = op->on_gpu[i] + start;
    segment->layout = &op->layouts[i];
}

static void bring_back(operation *op, size_t i)
{
    memcpy(op->memory[i], fake_gpu_peek(op->on_gpu[i]), op->memory_size[i]);
    if (op->is_registered[i])
        assert_ok(ferry_gpu_release(op->on_gpu[i]));
    fake_gpu_free(op->on_gpu[i]);
}

static void submit(operation *op, ferry_file *file, model *truth, placement where, uint64_t *seed)
{
    choose_segments(op, seed);
    const bool writes = random_below(seed, 2);
    for (size_t i = 0; i < op->count; i++) {
        const ferry_segment *segment = &op->segments[i];
        const uint64_t end = segment->size ? segment->offset + segment->size : 0;
        if (writes) {
            memcpy(truth->bytes + segment->offset, segment->data, segment->size);
            truth->size = ferry_max(truth->size, end);
        } else if (end > truth->size) {
            op->expected_status = -ENODATA;
        }
    }
    for (size_t i = 0; !writes && !op->expected_status && i < op->count; i++)
        memcpy(op->expected[i] + ((char *)op->segments[i].data - op->memory[i]),
               truth->bytes + op->segments[i].offset, op->segments[i].size);
    for (size_t i = 0; where != HOST_ONLY && i < op->count; i++)
        if (random_below(seed, 5))
            move_to_gpu(op, i, seed);
    const ferry_transfer_options *options = random_below(seed, 6) ? NULL : VALIDATE;
    assert_ok((writes ? ferry_write_many : ferry_read_many)(file, op->segments, op->count, options,
                                                            &op->request));
}

static void run_seed(const char *backend, placement where, uint64_t first_seed)
{
    uint64_t seed = first_seed;
    ferry_engine_options options = {.struct_size = sizeof options, .backend = backend};
    options.threads = 1 + (uint32_t)random_below(&seed, 3);
    options.queue_depth = 1U << random_below(&seed, 6);
    options.block_size = (uint64_t[]){8 * KIB, 60 * KIB, 0}[random_below(&seed, 3)];
    options.staging_bytes = (uint64_t[]){48 * KIB, MIB, 8 * MIB}[random_below(&seed, 3)];
    options.direct = (ferry_switch)random_below(&seed, 3);
    options.single_submit = (ferry_switch)random_below(&seed, 3);
    options.overlap_events = (ferry_switch)random_below(&seed, 3);
    options.gds = where == GPUS_STAGED ? FERRY_OFF : FERRY_DEFAULT;
    ferry_engine *engine = backend ? make_engine(&options) : make_faulty_engine(&options, seed);
    device.is_erratic = true;

    model *truth = calloc(1, sizeof *truth);
    operation *ops = calloc(REQUESTS, sizeof *ops);
    const bool replaces = random_below(&seed, 3) == 0;
    truth->size = replaces || random_below(&seed, 2) ? 0 : random_extent(&seed, FURTHEST);
    fill_random(truth->bytes, truth->size, seed);
    put_cold_file("file", truth->bytes, truth->size);
    ferry_file *file = open_file(engine, "file", replaces ? FERRY_OPEN_REPLACE : FERRY_OPEN_WRITE);
    for (size_t i = 0; i < REQUESTS; i++)
        submit(&ops[i], file, truth, where, &seed);

    for (operation *op = ops; op < ops + REQUESTS; op++) {
        int status = finish(op->request);
        bool is_right = status == op->expected_status;
        for (size_t i = 0; i < op->count; i++) {
            if (op->on_gpu[i])
                bring_back(op, i);
            is_right &= memcmp(op->memory[i], op->expected[i], op->memory_size[i]) == 0;
            free(op->memory[i]);
            free(op->expected[i]);
        }
        if (!is_right)
            fail_msg("%s, seed %llu, request %td: %s", backend ? backend : "faulty",
                     (unsigned long long)first_seed, op - ops,
                     status ? ferry_last_error()->message : "wrong bytes");
    }
    close_file(file);
    assert_file_holds("file", truth->bytes, truth->size);
    assert_true(stats_of(engine).peak_staging_bytes <= options.staging_bytes);
    ferry_engine_free(engine);
    unlink("file");
    free(ops);
    free(truth);
}

static void run_seeds(const char *backend, placement where, uint64_t first, uint64_t count)
{
    const char *wanted = getenv("FERRY_TEST_SEEDS");
    for (uint64_t i = 0; i < (wanted ? strtoull(wanted, NULL, 10) : count); i++)
        run_seed(backend, where, first + i);
}

static void every_backend_matches_the_model(void **state)
{
    (void)state;
    for (const char *const *name = real_backends(); *name; name++)
        run_seeds(*name, HOST_ONLY, 0, 25);
}

static void an_erratic_device_matches_the_model(void **state)
{
    (void)state;
    run_seeds(NULL, HOST_ONLY, 0, 25);
}

static void run_on_gpus(placement where)
{
    uint64_t first = 1000 * (uint64_t)where;
    for (const char *const *name = real_backends(); *name; name++)
        run_seeds(*name, where, first += 100, IS_SLOW ? 1 : 3);
    run_seeds(NULL, where, first + 100, IS_SLOW ? 1 : 4);
    assert_int_equal(fake_gpu_count("devices_used"), 3);
    assert_true(fake_gpu_count("copied_bytes") > 0);
    assert_int_equal(fake_gpu_count("unaligned_bytes"), 0);
}

static void staged_gpu_memory_matches_the_model(void **state)
{
    (void)state;
    run_on_gpus(GPUS_STAGED);
    assert_int_equal(fake_gpu_count("cufile_bytes"), 0);
}

static void gpudirect_matches_the_model(void **state)
{
    (void)state;
    run_on_gpus(GPUS_DIRECT);
    assert_in_range(fake_gpu_count("bounced_bytes"), 1, fake_gpu_count("cufile_bytes") - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(every_backend_matches_the_model),
        SCRATCH_TEST(an_erratic_device_matches_the_model),
        GPU_TEST(staged_gpu_memory_matches_the_model),
        GPU_TEST(gpudirect_matches_the_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
