/* The planner and the span arithmetic, on addresses that are never touched. */
#include "plan/plan.h"
#include "support/support.h"

enum { MOST_SPANS = 12, UNIT = 4096 };

static const ferry_geometry direct = {UNIT, 512, MIB, 512 * KIB, FERRY_MEMORY_HOST, false};

static char *address(uintptr_t value)
{
    return (char *)value; /* NOLINT(performance-no-int-to-ptr): never dereferenced */
}

/* One letter for each block's route. */
static const char *routes(const ferry_geometry *geometry, ferry_intent intent, ferry_region region)
{
    static char letters[32];
    ferry_span span = {region.begin, region.end, &region};
    ferry_plan plan;
    size_t count = 0;
    for (ferry_plan_start(&plan, geometry, intent, &span, 1); !ferry_plan_is_finished(&plan);)
        letters[count++] = "zse"[ferry_plan_next(&plan).route];
    letters[count] = '\0';
    return letters;
}

static ferry_region host(uintptr_t data, uint64_t begin, uint64_t size)
{
    return (ferry_region){
        .data = address(data), .begin = begin, .end = begin + size, .kind = FERRY_MEMORY_HOST};
}

static void congruent_memory_goes_straight_to_the_device(void **state)
{
    (void)state;
    assert_string_equal(routes(&direct, FERRY_READING, host(UNIT, 0, 2 * MIB)), "zz");
    assert_string_equal(routes(&direct, FERRY_READING, host(UNIT, UNIT, UNIT)), "z");
    assert_string_equal(routes(&direct, FERRY_READING, host(UNIT + 64, 64, MIB)), "szs");
    assert_string_equal(routes(&direct, FERRY_WRITING, host(UNIT + 64, 64, MIB)), "eze");
    assert_string_equal(routes(&direct, FERRY_WRITING_PADDED, host(UNIT + 64, 64, MIB)), "szs");
    assert_string_equal(routes(&direct, FERRY_READING, host(UNIT + 64, 0, MIB)), "ss");
    assert_string_equal(routes(&direct, FERRY_WRITING, host(UNIT + 64, 0, MIB + 1)), "sse");
}

static void device_memory_is_staged_unless_the_file_reaches_it(void **state)
{
    (void)state;
    ferry_region region = host(UNIT, 0, MIB);
    region.kind = FERRY_MEMORY_DEVICE;
    assert_string_equal(routes(&direct, FERRY_READING, region), "ss");
    ferry_geometry reaching = direct;
    reaching.reachable |= FERRY_MEMORY_DEVICE;
    assert_string_equal(routes(&reaching, FERRY_READING, region), "z");
}

static uint64_t random_length(uint64_t *seed)
{
    static const uint64_t scales[] = {3, 600, 3 * FERRY_UNIT, 700 * KIB};
    uint64_t length = random_below(seed, scales[random_below(seed, COUNT_OF(scales))]);
    return random_below(seed, 3) ? length : ferry_align_up(length, UNIT);
}

static void check_block(const ferry_plan *plan, const ferry_block *block, uint64_t payload)
{
    const ferry_geometry *geometry = &plan->geometry;
    assert_int_equal(block->offset % geometry->alignment, 0);
    assert_int_equal(block->length % geometry->alignment, 0);
    assert_true(block->offset <= block->begin && block->end <= block->offset + block->length);
    if (block->route == FERRY_ZERO_COPY) {
        uintptr_t first = (uintptr_t)ferry_span_address(block->spans, block->offset);
        assert_int_equal(first % geometry->memory_alignment, 0);
        assert_int_equal(block->spans->region->kind, FERRY_MEMORY_HOST);
        assert_int_equal(block->span_count, 1);
        assert_int_equal(payload, block->length);
        assert_true(block->offset % geometry->zero_copy_size + block->length <=
                    geometry->zero_copy_size);
    } else if (block->route == FERRY_EXACT) {
        assert_true(geometry->writes_exactly);
        assert_int_equal(block->length, geometry->alignment);
        assert_int_equal(payload, block->end - block->begin);
        assert_true(payload < block->length);
    } else if (block->route == FERRY_EDGE) {
        assert_false(geometry->writes_exactly);
        assert_int_equal(plan->intent, FERRY_WRITING);
        assert_int_equal(block->length, geometry->alignment);
    } else {
        assert_true(block->offset % geometry->staged_size + block->length <= geometry->staged_size);
        if (plan->intent == FERRY_WRITING)
            assert_int_equal(payload, block->length);
    }
}

static void every_byte_is_planned_exactly_once(void **state)
{
    (void)state;
    for (uint64_t round = 0; round < 20000; round++) {
        uint64_t seed = round;
        ferry_geometry geometry = direct;
        geometry.staged_size = FERRY_UNIT << random_below(&seed, 8);
        geometry.zero_copy_size = geometry.staged_size << random_below(&seed, 2);
        if (random_below(&seed, 5) == 0)
            geometry.alignment = geometry.memory_alignment = 1;
        const ferry_intent intent = (ferry_intent)random_below(&seed, 3);
        geometry.writes_exactly = round % 4 > 1;

        ferry_region regions[MOST_SPANS];
        ferry_span spans[MOST_SPANS];
        uint64_t covered[MOST_SPANS], at = round % 2 ? 0 : 5 * FERRY_GIB;
        const size_t count = 1 + random_below(&seed, MOST_SPANS);
        for (size_t i = 0; i < count; i++) {
            at += random_below(&seed, 2) ? 0 : random_length(&seed);
            uintptr_t data = FERRY_GIB + at + (random_below(&seed, 3) ? 0 : 64);
            regions[i] = host(data, at, ferry_max(1, random_length(&seed)));
            if (random_below(&seed, 8) == 0)
                regions[i].kind = FERRY_MEMORY_STRIDED;
            spans[i] = (ferry_span){at, regions[i].end, &regions[i]};
            covered[i] = at;
            if (intent != FERRY_READING || random_below(&seed, 5))
                at = regions[i].end;
        }

        ferry_plan plan;
        uint64_t written_to = 0;
        ferry_plan_start(&plan, &geometry, intent, spans, count);
        while (!ferry_plan_is_finished(&plan)) {
            const ferry_block block = ferry_plan_next(&plan);
            uint64_t payload = 0;
            for (size_t i = 0; i < block.span_count; i++) {
                ferry_span piece = ferry_block_piece(&block, i);
                assert_true(piece.begin < piece.end);
                assert_int_equal(piece.begin, covered[piece.region - regions]);
                covered[piece.region - regions] = piece.end;
                payload += piece.end - piece.begin;
            }
            check_block(&plan, &block, payload);
            const bool is_exact = block.route == FERRY_EXACT;
            assert_true(intent == FERRY_READING ||
                        (is_exact ? block.begin : block.offset) >= written_to);
            written_to = is_exact ? block.end : block.offset + block.length;
        }
        for (size_t i = 0; i < count; i++)
            assert_int_equal(covered[i], spans[i].end);
    }
}

static void the_last_segment_wins_each_byte(void **state)
{
    (void)state;
    for (uint64_t round = 0; round < 5000; round++) {
        uint64_t seed = round;
        ferry_region regions[MOST_SPANS];
        ferry_span spans[MOST_SPANS];
        const ferry_region *expected[64] = {0}, *found[64] = {0};
        size_t count = 1 + random_below(&seed, MOST_SPANS);
        for (size_t i = 0; i < count; i++) {
            uint64_t begin = random_below(&seed, 40);
            spans[i] = (ferry_span){begin, begin + 1 + random_below(&seed, 20), &regions[i]};
            for (uint64_t at = begin; at < spans[i].end; at++)
                expected[at] = &regions[i];
        }
        ferry_spans_sort(spans, count);
        ferry_span *pieces = ferry_spans_last_wins(spans, &count);
        for (size_t i = 0; i < count; i++) {
            assert_true(pieces[i].begin < pieces[i].end);
            assert_true(i == 0 || pieces[i].begin >= pieces[i - 1].end);
            for (uint64_t at = pieces[i].begin; at < pieces[i].end; at++)
                found[at] = pieces[i].region;
        }
        assert_memory_equal(found, expected, sizeof found);

        const uint64_t at = random_below(&seed, 63);
        ferry_span probe = {at, at + 2, NULL};
        assert_int_equal(ferry_spans_meet(pieces, count, &probe, 1), found[at] || found[at + 1]);
        free(pieces);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(congruent_memory_goes_straight_to_the_device),
        cmocka_unit_test(device_memory_is_staged_unless_the_file_reaches_it),
        cmocka_unit_test(every_byte_is_planned_exactly_once),
        cmocka_unit_test(the_last_segment_wins_each_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
