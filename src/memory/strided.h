/* Copying between strided memory and any part of its row-major bytes. */
#ifndef FERRY_MEMORY_STRIDED_H
#define FERRY_MEMORY_STRIDED_H

#include "tensorferry.h"

/* A layout with every dimension merged that can be. */
typedef struct ferry_strided {
    size_t item_size;
    uint64_t sign_bytes;
    size_t run; /* Bytes that lie together. The axes step over whole runs. */
    size_t axis_count;
    struct ferry_axis {
        int64_t length, stride;
    } axes[];
} ferry_strided;

/*
 * Check an imported layout against the size that it should have, and simplify it.
 * Release *strided with free(). It is NULL if the memory turns out to be plain bytes.
 */
int ferry_strided_create(const ferry_layout *layout, size_t size, bool is_destination,
                         ferry_strided **strided);

/* The range of memory that it touches, in bytes from the first item. */
void ferry_strided_extent(const ferry_strided *strided, int64_t *lowest, int64_t *end);

/* Apply sign_bytes to the row-major bytes [skip, skip + size), as a gather or scatter does. */
void ferry_strided_flip_signs(const ferry_strided *strided, uint64_t skip, char *packed,
                              size_t size);

/* Copy the row-major bytes [skip, skip + size) of data into packed. */
void ferry_strided_gather(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                          size_t size);

/* The reverse. It may change packed. */
void ferry_strided_scatter(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                           size_t size);

/* Copy size row-major bytes between two layouts of one shape. Either is NULL for plain bytes. */
int ferry_strided_copy(const ferry_strided *into_layout, char *into, const ferry_strided *layout,
                       char *source, size_t size);

#endif
