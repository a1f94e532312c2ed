#include "store/slice.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"

typedef struct box {
    ferry_layout layout;
    int64_t shape[FERRY_MAX_DIMENSIONS];
} box;

static void narrow_to_part_of_item(ferry_layout *layout, uint64_t skip, uint64_t size)
{
    layout->sign_bytes = skip < 64 ? layout->sign_bytes >> skip : 0;
    if (size < 64)
        layout->sign_bytes &= ((uint64_t)1 << size) - 1;
    layout->item_size = size;
    layout->dimensions = 0;
}

/* The largest box of whole's items that starts at skip and has at most limit bytes. */
static ferry_segment cut_box(char *data, const ferry_layout *whole, uint64_t skip, uint64_t limit,
                             box *cut)
{
    cut->layout = *whole;
    if (!whole->item_size)
        return (ferry_segment){.data = data + skip, .size = limit, .layout = &cut->layout};

    const uint64_t within_item = skip % whole->item_size;
    uint64_t size = ferry_min(whole->item_size - within_item, limit);
    narrow_to_part_of_item(&cut->layout, within_item, size);
    data += within_item;

    /* step is the bytes that one index of the axis spans. A box may take in an axis if it
     * already has all of the axes inside it. */
    uint64_t step = whole->item_size;
    for (size_t axis = whole->dimensions; axis--;) {
        const uint64_t length = (uint64_t)whole->shape[axis], index = skip / step % length;
        data += (int64_t)index * whole->strides[axis];
        if (size == step) {
            const uint64_t taken = ferry_min(length - index, limit / step);
            cut->shape[axis] = (int64_t)taken;
            cut->layout.shape = &cut->shape[axis];
            cut->layout.strides = &whole->strides[axis];
            cut->layout.dimensions++;
            size = taken * step;
        }
        step *= length;
    }
    return (ferry_segment){.data = data, .size = size, .layout = &cut->layout};
}

int ferry_slice(const ferry_segment *whole, uint64_t skip, uint64_t size, uint64_t offset,
                ferry_segment **segments, size_t *count)
{
    ferry_layout layout;
    int rc = ferry_sized_import(&layout, sizeof layout, whole->layout, "ferry_layout");
    if (rc < 0)
        return rc;
    layout.struct_size = sizeof layout;

    /* Boxes grow by an axis at a time from part of an item, and then shrink likewise. */
    const size_t most = 2 * (layout.dimensions + 1);
    *segments = malloc(most * (sizeof(ferry_segment) + sizeof(box)));
    if (!*segments)
        return ferry_no_memory();
    box *boxes = (box *)(*segments + most);
    *count = 0;
    for (uint64_t done = 0; done < size; ++*count) {
        ferry_segment *segment = &(*segments)[*count];
        *segment = cut_box(whole->data, &layout, skip + done, size - done, &boxes[*count]);
        segment->offset = offset + done;
        done += segment->size;
    }
    return 0;
}
