/* Describing a range of a segment's bytes, whatever its layout, as segments of their own. */
#ifndef FERRY_STORE_SLICE_H
#define FERRY_STORE_SLICE_H

#include "tensorferry.h"

/*
 * Describe the row-major bytes [skip, skip + size) of whole, which has a sound layout, placed
 * at offset in a file. size is not 0. Release *segments, and with it their layouts, by free().
 */
int ferry_slice(const ferry_segment *whole, uint64_t skip, uint64_t size, uint64_t offset,
                ferry_segment **segments, size_t *count);

#endif
