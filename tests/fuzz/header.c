/* A safetensors header is refused in one line, or describes tensors that fill the file exactly. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/format.h"
#include "checkpoint/header.h"
#include "checkpoint/padding.h"
#include "fuzz.h"

/* No mutation keeps checksums right, and only a header with right ones is read to its end. */
static void mend_checksums(char *text, size_t size)
{
    enum { GUARDED_FROM = FERRY_OPENING_BYTES + FERRY_CHECKSUM_DIGITS };
    if (size > GUARDED_FROM && !strncmp(text, FERRY_BEFORE_VERSION, strlen(FERRY_BEFORE_VERSION))) {
        char opening[GUARDED_FROM + 2];
        snprintf(opening, sizeof opening, "%s%08x", ferry_checksum_opening(size).text,
                 ferry_crc32(0, text + GUARDED_FROM, size - GUARDED_FROM));
        memcpy(text, opening, GUARDED_FROM);
    } else if (size >= ferry_padding_size(0) && strchr(" \t\n\r", text[size - 2])) {
        size_t count = size % 2; /* One more, at times, than there can be tensors. */
        for (const char *next = text; (next = strstr(next, "\"dtype\"")); next++)
            count++;
        ferry_padding_finish(text, size, count);
    }
}

static void check_header(const ferry_header *header, size_t size, uint64_t file_size)
{
    uint64_t end = FERRY_LENGTH_BYTES + size;
    for (size_t i = 0; i < header->tensor_count; i++) {
        const ferry_header_tensor *tensor = &header->tensors[i];
        unsigned __int128 bits = tensor->dtype->bits;
        for (size_t axis = 0; axis < tensor->dimensions; axis++)
            bits *= (uint64_t)header->shapes[tensor->shape_at + axis];
        require(tensor->offset == end && bits == (unsigned __int128)tensor->size * 8);
        require(is_text(tensor->name) && tensor->dimensions <= FERRY_MAX_DIMENSIONS);
        end += tensor->size;
    }
    require(end == file_size && (header->has_metadata || !header->metadata_count));
    for (size_t i = 0; i < header->metadata_count; i++)
        require(is_text(header->metadata[i].key) && is_text(header->metadata[i].value));
}

static int parse(const uint8_t *data, size_t size, uint64_t file_size, bool mends)
{
    char *text = terminated_copy(data, size);
    if (mends)
        mend_checksums(text, size);
    ferry_header header;
    const int rc = ferry_header_parse(text, size, file_size, mends, "input", &header);
    if (rc == 0)
        check_header(&header, size, file_size);
    else
        require(is_format_error(rc));
    ferry_header_destroy(&header);
    free(text);
    return rc;
}

/* The file's size that the latest refusal asked for, or 0. */
static uint64_t size_wanted(void)
{
    const char *number = strstr(ferry_last_error()->reason, "its header describes ");
    uint64_t size = 0;
    for (; number && *number; number++)
        size = *number >= '0' && *number <= '9' ? size * 10 + (uint64_t)(*number - '0') : size;
    return size;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t length;
    const int rc = ferry_header_length((ferry_text){(const char *)data, size}, size, "", &length);
    require(rc == 0 ? FERRY_LENGTH_BYTES + length <= size : is_format_error(rc));
    for (int mends = 0; mends < 2; mends++)
        if (parse(data, size, FERRY_LENGTH_BYTES + size, mends) < 0 && size_wanted())
            parse(data, size, size_wanted(), mends);
    return 0;
}
