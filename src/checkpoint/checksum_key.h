/* Reading the metadata key that holds a file's checksums in version 1. See also padding.h. */
#ifndef FERRY_CHECKPOINT_CHECKSUM_KEY_H
#define FERRY_CHECKPOINT_CHECKSUM_KEY_H

#include "tensorferry.h"

/*
 * 1 if we wrote this header and it is intact, or an error if it is damaged. 0 if another tool
 * wrote it, even with a copy of our metadata, or a later version did.
 */
int ferry_checksum_key_check_header(ferry_text header, const char *path);

typedef struct ferry_checksum_key {
    bool has_metadata; /* Whether the caller gave any. */
    const char *digits;
} ferry_checksum_key;

/* Take apart the key's value in such a header, which must be for this many tensors. */
int ferry_checksum_key_parse(ferry_text value, size_t tensors, const char *path,
                             ferry_checksum_key *key);

uint32_t ferry_checksum_key_get(const ferry_checksum_key *key, size_t tensor);

#endif
