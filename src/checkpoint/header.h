/* Parsing the header of a safetensors file: one pass, no tree, and no I/O. */
#ifndef FERRY_CHECKPOINT_HEADER_H
#define FERRY_CHECKPOINT_HEADER_H

#include "checkpoint/dtypes.h"
#include "tensorferry.h"

typedef struct ferry_header_tensor {
    ferry_text name;
    const ferry_dtype *dtype;
    uint64_t offset; /* From the start of the file. */
    uint64_t size;
    uint32_t shape_at; /* In the header's shapes. */
    uint32_t dimensions;
    uint32_t checksum;
    uint32_t rank; /* With has_ranks, its place in the order that the saver was given. */
} ferry_header_tensor;

typedef struct ferry_header {
    ferry_header_tensor *tensors; /* In the order of their data, which has no gaps. */
    size_t tensor_count;
    int64_t *shapes;
    ferry_metadata *metadata; /* Without the checksum key. */
    size_t metadata_count;
    bool has_metadata, has_checksums, has_ranks;
} ferry_header;

/* How long the header is, given the file's first FERRY_HEAD_BYTES; or why it can't have one. */
int ferry_header_length(ferry_text head, uint64_t file_size, const char *path, size_t *length);

/*
 * Check a header against itself and the file's size. text[length] must be NUL. The text is
 * overwritten, and the result points into it. On failure there is nothing to destroy.
 */
int ferry_header_parse(char *text, size_t length, uint64_t file_size, bool checks, const char *path,
                       ferry_header *header);

void ferry_header_destroy(ferry_header *header);

#endif
