#include "checkpoint/kinds.h"

#include <string.h>

#include "base/error.h"
#include "checkpoint/format.h"

typedef struct signature {
    const char *prefix;
    ferry_kind kind;
} signature;

static const signature binary_signatures[] = {
    {"PK\x03\x04", FERRY_KIND_ZIP},
    {"PK\x05\x06", FERRY_KIND_ZIP},
    {"\x80\x02", FERRY_KIND_PICKLE},
    {"\x80\x03", FERRY_KIND_PICKLE},
    {"\x80\x04", FERRY_KIND_PICKLE},
    {"\x80\x05", FERRY_KIND_PICKLE},
    {"L119547037146038801333356L", FERRY_KIND_PICKLE}, /* torch's number, in protocol 0 or 1. */
    {"\x93NUMPY", FERRY_KIND_NUMPY},
    {"GGUF", FERRY_KIND_GGUF},
    {"\x89HDF", FERRY_KIND_HDF5},
    {"\x1f\x8b\x08", FERRY_KIND_COMPRESSED},
    {"\x28\xb5\x2f\xfd", FERRY_KIND_COMPRESSED},
    {"\3757zXZ", FERRY_KIND_COMPRESSED},
    {"BZh", FERRY_KIND_COMPRESSED},
    {0},
};

static const signature text_signatures[] = {
    {"version https://git-lfs", FERRY_KIND_LFS_POINTER},
    {"version https://hawser", FERRY_KIND_LFS_POINTER},
    {"<!doctype", FERRY_KIND_HTML},
    {"<html", FERRY_KIND_HTML},
    {"<head", FERRY_KIND_HTML},
    {"<body", FERRY_KIND_HTML},
    {"<?xml", FERRY_KIND_HTML},
    {"<!--", FERRY_KIND_HTML},
    {"<error", FERRY_KIND_HTML},
    {"{", FERRY_KIND_JSON},
    {0},
};

static bool has_at(ferry_text head, size_t at, const char *bytes, size_t size)
{
    return at + size <= head.size && memcmp(head.data + at, bytes, size) == 0;
}

static size_t after_blanks(ferry_text head, size_t at)
{
    while (at < head.size &&
           (head.data[at] == ' ' || (head.data[at] >= '\t' && head.data[at] <= '\r')))
        at++;
    return at;
}

int ferry_first_header_byte(ferry_text head)
{
    const size_t at = after_blanks(head, FERRY_LENGTH_BYTES);
    return at < head.size ? (unsigned char)head.data[at] : -1;
}

static ferry_kind identify_text(ferry_text head)
{
    const size_t at = after_blanks(head, has_at(head, 0, "\xEF\xBB\xBF", 3) ? 3 : 0);
    for (const signature *each = text_signatures; each->prefix; each++) {
        const size_t size = strlen(each->prefix);
        if (at + size <= head.size && strncasecmp(head.data + at, each->prefix, size) == 0)
            return each->kind;
    }
    return FERRY_KIND_UNKNOWN;
}

ferry_kind ferry_identify(ferry_text head)
{
    if (!head.size)
        return FERRY_KIND_EMPTY;
    /* First, since a header's length can begin like any of the others. */
    if (has_at(head, 4, "\0\0\0\0", 4) && ferry_first_header_byte(head) == '{')
        return FERRY_KIND_SAFETENSORS;
    for (const signature *each = binary_signatures; each->prefix; each++)
        if (has_at(head, 0, each->prefix, strlen(each->prefix)))
            return each->kind;
    if (has_at(head, 257, "ustar", 5))
        return FERRY_KIND_TAR;
    return memchr(head.data, 0, head.size) ? FERRY_KIND_UNKNOWN : identify_text(head);
}

const char *ferry_describe_kind(ferry_kind kind)
{
    static const char *const descriptions[] = {
        [FERRY_KIND_SAFETENSORS] = "a safetensors file; load it with tensorferry.torch.load_file",
        [FERRY_KIND_ZIP] =
            "a zip archive, as torch.save writes; load it with tensorferry.torch.load",
        [FERRY_KIND_PICKLE] =
            "a pickle, as in torch.save's legacy format; load it with tensorferry.torch.load",
        [FERRY_KIND_TAR] = "a tar archive",
        [FERRY_KIND_LFS_POINTER] =
            "a Git LFS pointer, not the data that it stands for; fetch that with git lfs pull",
        [FERRY_KIND_HTML] = "an HTML or XML page, probably the error from a failed download",
        [FERRY_KIND_JSON] = "JSON text",
        [FERRY_KIND_NUMPY] = "a NumPy .npy file; load it with numpy.load",
        [FERRY_KIND_GGUF] = "a GGUF file",
        [FERRY_KIND_HDF5] = "an HDF5 file",
        [FERRY_KIND_COMPRESSED] = "a compressed file; unpack it first",
        [FERRY_KIND_EMPTY] = "empty",
        [FERRY_KIND_UNKNOWN] = "of an unknown format",
    };
    return descriptions[kind < FERRY_KIND_UNKNOWN ? kind : FERRY_KIND_UNKNOWN];
}

int ferry_wrong_kind(const char *path, ferry_kind kind, const char *expected)
{
    return ferry_format_error(path, "not %s: it is %s", expected, ferry_describe_kind(kind));
}
