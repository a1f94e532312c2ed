/* Host memory that the processor can reach and a device can't: it is staged after all. */
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/faulty_device.h"
#include "support/support.h"

enum { SIZE = 3 << 20, MEMFD_SECRET = 447 };

/* Blocks larger than all the staging, and more of them at once than it can serve. */
#define TIGHT(name)                                                                                \
    OPTIONS(.backend = (name), .direct = FERRY_ON, .threads = 1, .block_size = MIB,                \
            .staging_bytes = 512 * KIB)

static void move_checked(bool writes, ferry_file *file, char *memory, uint32_t expected)
{
    uint32_t checksum;
    const ferry_transfer_options options = {.struct_size = sizeof options, .checksums = &checksum};
    ferry_request *request;
    assert_ok((writes ? ferry_write_many : ferry_read_many)(
        file, &(ferry_segment){memory, SIZE, 0, NULL}, 1, &options, &request));
    assert_ok(finish(request));
    assert_int_equal(checksum, expected);
}

static void round_trip(ferry_engine *engine, char *memory)
{
    char *data = random_bytes(SIZE, 1);
    const uint32_t checksum = ferry_crc32(0, data, SIZE);
    ferry_file *file = open_file(engine, "file", CREATE | FERRY_OPEN_TRUNCATE);
    memcpy(memory, data, SIZE);
    move_checked(true, file, memory, checksum);
    memset(memory, 0, SIZE);
    move_checked(false, file, memory, checksum);
    assert_memory_equal(memory, data, SIZE);
    assert_int_equal(stats_of(engine).staged_bytes, 2 * SIZE);
    close_file(file);
    assert_file_holds("file", data, SIZE);
    ferry_engine_free(engine);
    free(data);
}

static void memory_that_cannot_be_pinned_is_staged(void **state)
{
    (void)state;
    char *memory = aligned_alloc(4096, SIZE);
    ferry_engine *engine = make_faulty_engine(TIGHT(NULL), 1);
    device.is_erratic = true;
    device.unreachable = memory;
    device.unreachable_size = SIZE;
    round_trip(engine, memory);
    free(memory);

    /* And the real thing, on a kernel that has it. */
    const int fd = (int)syscall(MEMFD_SECRET, 0);
    memory = fd >= 0 && ftruncate(fd, SIZE) == 0
                 ? mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                 : MAP_FAILED;
    for (const char *const *name = real_backends(); memory != MAP_FAILED && *name; name++)
        round_trip(make_engine(TIGHT(*name)), memory);
    munmap(memory, SIZE);
    close(fd);
}

static void a_bad_page_inside_a_block_is_still_an_error(void **state)
{
    (void)state;
    char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    put_cold_file("file", memory, SIZE);
    assert_int_equal(mprotect(memory + MIB + 64 * KIB, 1, PROT_NONE), 0);
    for (ferry_switch direct = FERRY_ON; direct <= FERRY_OFF; direct++) {
        ferry_engine *engine = make_engine(OPTIONS(.direct = direct));
        ferry_file *file = open_file(engine, "file", FERRY_OPEN_WRITE);
        assert_fails(read_now(file, memory, SIZE, 0), EFAULT, "not writable");
        assert_fails(write_now(file, memory, SIZE, 0), EFAULT, "not readable");
        ferry_file_free(file);
        ferry_engine_free(engine);
    }
    munmap(memory, SIZE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(memory_that_cannot_be_pinned_is_staged),
        SCRATCH_TEST(a_bad_page_inside_a_block_is_still_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
