/* The dtypes of safetensors. */
#ifndef FERRY_CHECKPOINT_DTYPES_H
#define FERRY_CHECKPOINT_DTYPES_H

#include <stddef.h>

typedef struct ferry_dtype {
    const char *name;
    unsigned bits;
} ferry_dtype;

enum { FERRY_DTYPE_COUNT = 22 };

/* In the stock library's order. It lays tensors out from the last of these to the first. */
extern const ferry_dtype ferry_dtypes[FERRY_DTYPE_COUNT];

/* A row of that table, or NULL. */
const ferry_dtype *ferry_dtype_find(const char *name, size_t size);

#endif
