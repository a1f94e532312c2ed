/* Checksums worked out on the way, against zlib's over the whole. */
#include <zlib.h>

#include "support/faulty_device.h"
#include "support/support.h"

static void the_crc_is_zips(void **state)
{
    (void)state;
    assert_int_equal(ferry_crc32(ferry_crc32(0, "1234", 4), "56789", 5), 0xCBF43926);
    assert_int_equal(ferry_crc32(7, NULL, 0), 7);
    char *data = random_bytes(6000, 1);
    for (uint32_t size = 1; size < 5900; size += 3) {
        const char *start = data + size % 64;
        assert_int_equal(ferry_crc32(size, start, size), crc32(size, (const Bytef *)start, size));
    }
    free(data);
}

static void every_path_gives_each_segments_crc(void **state)
{
    (void)state;
    enum { COUNT = 7, SIZE = 6 << 20 };
    char *memory = random_bytes(SIZE, 1), *on_disk = random_bytes(SIZE, 2);
    const int64_t shape[] = {300, 250}, strides[] = {4, 1200};
    const ferry_layout transposed = {sizeof transposed, 4, 2, shape, strides, .sign_bytes = 1 << 3};
    /* Zero-copy with edges, staged, strided, small neighbours, empty; out of order. */
    const ferry_segment segments[COUNT] = {
        {memory + 3 * MIB + 77, 2 * MIB, 3 * MIB + 77, NULL},
        {memory + 1, 2 * MIB + 5, 0, NULL},
        {memory + 5 * MIB + 512 * KIB, 300000, 2 * MIB + 5, &transposed},
        {memory + 3 * MIB, 1, 2 * MIB + 400000, NULL},
        {memory + 3 * MIB + 1, 50, 2 * MIB + 400001, NULL},
        {memory, 0, 9, NULL},
        {memory + 2 * MIB + 8 * KIB, 8 * KIB, 5 * MIB + 64 * KIB, NULL}};
    uint32_t written[COUNT], read_back[COUNT];
    ferry_transfer_options options = {.struct_size = sizeof options, .validate = FERRY_ON};

    for (ferry_switch direct = FERRY_ON; direct <= FERRY_OFF; direct++) {
        ferry_engine *engine =
            make_faulty_engine(OPTIONS(.direct = direct, .block_size = 192 * KIB), 1);
        device.is_erratic = true;
        ferry_file *file = open_file(engine, "file", CREATE);
        ferry_request *request;
        options.checksums = memset(written, 1, sizeof written);
        assert_ok(ferry_write_many(file, segments, COUNT, &options, &request));
        assert_ok(finish(request));
        options.checksums = memset(read_back, 1, sizeof read_back);
        assert_ok(ferry_read_many(file, segments, COUNT, &options, &request));
        assert_ok(finish(request));
        for (size_t i = 0; i < COUNT; i++) {
            assert_ok(read_now(file, on_disk, segments[i].size, segments[i].offset));
            assert_int_equal(written[i], crc32_z(0, (unsigned char *)on_disk, segments[i].size));
            assert_int_equal(read_back[i], written[i]);
        }
        const ferry_segment twice[] = {segments[1], segments[1]};
        assert_fails(ferry_write_many(file, twice, 2, &options, NULL), EINVAL, "overlap");
        close_file(file);
        ferry_engine_free(engine);
    }
    free(memory);
    free(on_disk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_crc_is_zips),
        SCRATCH_TEST(every_path_gives_each_segments_crc),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
