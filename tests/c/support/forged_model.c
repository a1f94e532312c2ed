#include "support/forged_model.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/support.h"

enum { HEADER_BYTES = 1001, LARGE_BYTES = 700003, DATA_BYTES = 1 << 20 };

const forged_tensor model_tensors[MODEL_TENSORS] = {
    [BIAS] = {"bias", "BF16", "3", 6},
    [NOTHING] = {"nothing", "F32", "0,5", 0},
    [MATRIX] = {"matrix", "F32", "300,170", sizeof(float[ROWS][COLUMNS])},
    [LARGE] = {"large", "U8", "700003", LARGE_BYTES},
    [STEP] = {"step", "I64", "", 8},
};

const char *model_bytes(size_t tensor)
{
    static char data[DATA_BYTES];
    static bool is_filled;
    if (!is_filled) {
        fill_random(data, sizeof data, 14);
        is_filled = true;
    }
    size_t offset = 0;
    for (size_t i = 0; i < tensor; i++)
        offset += model_tensors[i].size;
    return data + offset;
}

#define APPEND(text, ...) snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)

void forge_file(const char *path, size_t first, size_t end, bool has_checksums)
{
    char header[HEADER_BYTES + 1] = "{\"__metadata__\":{";
    size_t crc_at = 0, size = 0;
    if (has_checksums) {
        APPEND(header, "\"tensorferry.crc32\":\"1:%09d:", HEADER_BYTES);
        crc_at = strlen(header);
        APPEND(header, "00000000:1:");
        for (size_t i = first; i < end; i++)
            APPEND(header, "%08x", ferry_crc32(0, model_bytes(i), model_tensors[i].size));
        APPEND(header, "\",");
    }
    APPEND(header, "\"from\":\"%s\"}", path);
    for (const forged_tensor *each = model_tensors + first; each < model_tensors + end; each++) {
        APPEND(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
               each->name, each->dtype, each->shape, size, size + each->size);
        size += each->size;
    }
    APPEND(header, "%-*s", (int)(HEADER_BYTES - strlen(header)), "}");
    if (has_checksums) {
        char digits[9];
        snprintf(digits, sizeof digits, "%08x",
                 ferry_crc32(0, header + crc_at + 8, HEADER_BYTES - crc_at - 8));
        memcpy(header + crc_at, digits, 8);
    }

    static char file[8 + HEADER_BYTES + DATA_BYTES];
    memcpy(file, &(uint64_t){HEADER_BYTES}, 8);
    memcpy(file + 8, header, HEADER_BYTES);
    memcpy(file + 8 + HEADER_BYTES, model_bytes(first), size);
    put_cold_file(path, file, 8 + HEADER_BYTES + size);
}

void forge_index(const char *more, uint64_t total_size)
{
    char text[1024] = "";
    APPEND(text, "{\"metadata\": {\"total_size\": %" PRIu64 "}, \"weight_map\": {", total_size);
    for (size_t i = MODEL_TENSORS; i-- > 0;)
        APPEND(text, "\"%s\": \"%s.safetensors\"%s", model_tensors[i].name, i < LARGE ? "a" : "b",
               i ? "," : more);
    APPEND(text, "}}");
    put_cold_file(FORGED_INDEX, text, strlen(text));
}

void forge_folder(void)
{
    assert_int_equal(mkdir("model", 0777), 0);
    forge_file(FIRST_SHARD, 0, LARGE, true);
    forge_file(SECOND_SHARD, LARGE, MODEL_TENSORS, true);
    forge_index("", 0);
}

void flip_bit_at(const char *path, int64_t offset)
{
    const int fd = open(path, O_RDWR);
    const off_t at = lseek(fd, offset, offset < 0 ? SEEK_END : SEEK_SET);
    char byte = 0;
    assert_int_equal(pread(fd, &byte, 1, at), 1);
    byte ^= 1;
    assert_int_equal(pwrite(fd, &byte, 1, at), 1);
    close(fd);
}

ferry_checkpoint *open_checkpoint(ferry_engine *engine, const char *path, unsigned flags)
{
    ferry_checkpoint *checkpoint;
    assert_ok(ferry_checkpoint_open(engine, path, flags, &checkpoint));
    return checkpoint;
}

int read_parts(ferry_checkpoint *checkpoint, const ferry_tensor_part *parts, size_t count)
{
    ferry_request *request;
    const int rc = ferry_checkpoint_read(checkpoint, parts, count, &request);
    return rc < 0 ? rc : finish(request);
}
