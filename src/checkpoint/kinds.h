/* Telling what a file is from its first bytes, to explain why it can't be loaded. */
#ifndef FERRY_CHECKPOINT_KINDS_H
#define FERRY_CHECKPOINT_KINDS_H

#include "tensorferry.h"

enum { FERRY_HEAD_BYTES = 512 };

/* Python's Kind has the same numbers. */
typedef enum ferry_kind {
    FERRY_KIND_SAFETENSORS,
    FERRY_KIND_ZIP,
    FERRY_KIND_PICKLE,
    FERRY_KIND_TAR,
    FERRY_KIND_LFS_POINTER,
    FERRY_KIND_HTML,
    FERRY_KIND_JSON,
    FERRY_KIND_NUMPY,
    FERRY_KIND_GGUF,
    FERRY_KIND_HDF5,
    FERRY_KIND_COMPRESSED,
    FERRY_KIND_EMPTY,
    FERRY_KIND_UNKNOWN
} ferry_kind;

/* head is the file's first FERRY_HEAD_BYTES, or all of it. */
ferry_kind ferry_identify(ferry_text head);

/* The first byte after the length and any blanks, or -1 if head ends before it. */
int ferry_first_header_byte(ferry_text head);

/* Completes the sentence "The file is ...". */
const char *ferry_describe_kind(ferry_kind kind);

/* The error for a file that is not what was expected, such as "a safetensors file". */
int ferry_wrong_kind(const char *path, ferry_kind kind, const char *expected);

#endif
