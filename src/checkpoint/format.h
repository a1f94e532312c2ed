/* What the reader and the writer of safetensors must agree on. See docs/reference/formats.md. */
#ifndef FERRY_CHECKPOINT_FORMAT_H
#define FERRY_CHECKPOINT_FORMAT_H

#include <stddef.h>
#include <stdio.h>

#define FERRY_METADATA_NAME "__metadata__"
#define FERRY_CHECKSUM_KEY "tensorferry.crc32"
#define FERRY_SAFETENSORS_SUFFIX ".safetensors"
#define FERRY_INDEX_SUFFIX ".index.json"
/* In model-00001-save-0123abcd.safetensors, a shard that can't have its usual name. */
#define FERRY_SPARE_MARK "-save-"

#define FERRY_BEFORE_VERSION "{\"" FERRY_METADATA_NAME "\":{\"" FERRY_CHECKSUM_KEY "\":\""

enum {
    FERRY_LENGTH_BYTES = 8,
    FERRY_MAX_HEADER_BYTES = 100000000,
    FERRY_CHECKSUM_DIGITS = 8,
    /* Other writers pad by less, which tells their files from ours when they copy our metadata. */
    FERRY_LEAST_PADDING = 16,
    FERRY_OPENING_BYTES = sizeof FERRY_BEFORE_VERSION "1:123456789:" - 1
};

typedef struct ferry_opening {
    char text[FERRY_OPENING_BYTES + 2];
} ferry_opening;

/* How a header of this length starts if its checksums count. The CRC of the rest comes next. */
static inline ferry_opening ferry_checksum_opening(size_t length)
{
    ferry_opening opening;
    (void)snprintf(opening.text, sizeof opening.text,
                   FERRY_BEFORE_VERSION "1:%09u:", (unsigned)length);
    return opening;
}

#endif
