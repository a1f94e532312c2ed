#include "checkpoint/dtypes.h"

#include <string.h>

const ferry_dtype ferry_dtypes[FERRY_DTYPE_COUNT] = {
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
};

const ferry_dtype *ferry_dtype_find(const char *name, size_t size)
{
    for (size_t i = FERRY_DTYPE_COUNT; size && i-- > 0;) {
        const char *known = ferry_dtypes[i].name;
        if (*known == *name && strlen(known) == size && memcmp(known, name, size) == 0)
            return &ferry_dtypes[i];
    }
    return NULL;
}
