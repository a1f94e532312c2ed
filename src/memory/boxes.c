#include "memory/boxes.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"

typedef struct {
    size_t size;    /* Of its row-major bytes. */
    int64_t lowest; /* Its lowest address, from the first item of all. */
    size_t run;

    /* Its own axes, as they lie in its packed copy. */
    size_t dimensions;
    int64_t shape[FERRY_MAX_DIMENSIONS], packed_strides[FERRY_MAX_DIMENSIONS];
    int64_t packed_first; /* Where its first item is in that copy. */

    /* The same bytes in memory's order, innermost first, with all merged that can be. */
    size_t merged_run, step_count;
    struct step {
        int64_t length, stride, packed_stride;
    } steps[FERRY_MAX_DIMENSIONS];
} box;

static void add_step(box *self, struct step next)
{
    struct step *last = self->step_count ? &self->steps[self->step_count - 1] : NULL;
    if (!last && next.stride == (int64_t)self->merged_run)
        self->merged_run *= (size_t)next.length;
    else if (last && next.stride == last->stride * last->length)
        last->length *= next.length;
    else
        self->steps[self->step_count++] = next;
}

/* The axis with the smallest stride that has no place yet, or dimensions if there is none. */
static size_t next_in_memory(const box *self, const struct ferry_axis *axes)
{
    size_t found = self->dimensions;
    for (size_t i = self->dimensions; i-- > 0;)
        /* A broadcast axis never gets one, so its bytes move only once. */
        if (!self->packed_strides[i] && axes[i].stride && self->shape[i] > 1 &&
            (found == self->dimensions || llabs(axes[i].stride) < llabs(axes[found].stride)))
            found = i;
    return found;
}

static void lay_out(box *self, const struct ferry_axis *axes)
{
    int64_t packed_stride = (int64_t)self->run;
    for (size_t i; (i = next_in_memory(self, axes)) < self->dimensions;) {
        const int64_t length = self->shape[i], stride = axes[i].stride;
        self->packed_strides[i] = stride < 0 ? -packed_stride : packed_stride;
        if (stride < 0) {
            self->lowest += (length - 1) * stride;
            self->packed_first += (length - 1) * packed_stride;
        }
        add_step(self, (struct step){length, llabs(stride), packed_stride});
        packed_stride *= length;
    }
}

/* The largest box that starts at byte skip and fits in size bytes. */
static void find_box(const ferry_strided *strided, uint64_t skip, size_t size, box *self)
{
    const struct ferry_axis *axes = strided->axes;
    const size_t into_run = skip % strided->run;
    self->size = self->run = self->merged_run = ferry_min(size, strided->run - into_run);
    self->lowest = (int64_t)into_run;
    self->packed_first = 0;
    self->step_count = 0;

    /* It takes in axes from the innermost on, for as long as it has them whole. */
    size_t first = strided->axis_count;
    int64_t outer_length = 0;
    bool is_whole = self->run == strided->run;
    uint64_t rest = skip / strided->run;
    for (size_t i = strided->axis_count; i-- > 0; rest /= (uint64_t)axes[i].length) {
        const int64_t index = (int64_t)(rest % (uint64_t)axes[i].length);
        self->lowest += index * axes[i].stride;
        if (!is_whole)
            continue;
        first = i;
        outer_length = (int64_t)ferry_min(size / self->size, axes[i].length - index);
        self->size *= (size_t)outer_length;
        is_whole = outer_length == axes[i].length;
    }
    self->dimensions = strided->axis_count - first;
    for (size_t i = 0; i < self->dimensions; i++) {
        self->shape[i] = i ? axes[first + i].length : outer_length;
        self->packed_strides[i] = 0;
    }
    lay_out(self, axes + first);
}

/* One copy goes along the longest axis whose runs lie apart, and the others are looped over. */
static int visit_box(box *self, char *data, char *packed, ferry_row_visitor *visit, void *context)
{
    struct step along = {1, 0, 0};
    size_t chosen = self->step_count;
    for (size_t i = 0; i < self->step_count; i++)
        if (self->steps[i].length > along.length &&
            self->steps[i].stride >= (int64_t)self->merged_run)
            along = self->steps[chosen = i];
    if (chosen < self->step_count)
        self->steps[chosen].length = 1;

    int64_t copies = 1;
    for (size_t i = 0; i < self->step_count; i++)
        copies *= self->steps[i].length;
    int rc = 0;
    for (int64_t copy = 0; rc == 0 && copy < copies; copy++) {
        ferry_rows rows = {data + self->lowest, packed,           along.stride,
                           along.packed_stride, self->merged_run, along.length};
        int64_t rest = copy;
        for (const struct step *step = self->steps; rest; rest /= step->length, step++) {
            rows.data += rest % step->length * step->stride;
            rows.packed += rest % step->length * step->packed_stride;
        }
        rc = visit(context, &rows);
    }
    return rc;
}

int ferry_boxes_visit(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                      size_t size, ferry_row_visitor *visit, void *context)
{
    int rc = 0;
    box next;
    for (size_t done = 0; rc == 0 && done < size; done += next.size) {
        find_box(strided, skip + done, size - done, &next);
        rc = visit_box(&next, data, packed + done, visit, context);
    }
    return rc;
}

static int reorder_box(const box *self, bool to_row_major, char *packed)
{
    const ferry_layout layout = {.item_size = self->run,
                                 .dimensions = self->dimensions,
                                 .shape = self->shape,
                                 .strides = self->packed_strides};
    ferry_strided *order;
    int rc = ferry_strided_create(&layout, self->size, false, &order);
    if (rc < 0 || !order)
        return rc;
    char *before = malloc(self->size);
    if (before) {
        memcpy(before, packed, self->size);
        if (to_row_major)
            ferry_strided_gather(order, before + self->packed_first, 0, packed, self->size);
        else
            ferry_strided_scatter(order, packed + self->packed_first, 0, before, self->size);
    } else {
        rc = ferry_no_memory();
    }
    free(before);
    free(order);
    return rc;
}

static int reorder(const ferry_strided *strided, bool to_row_major, uint64_t skip, char *packed,
                   size_t size)
{
    int rc = 0;
    box next;
    for (size_t done = 0; rc == 0 && done < size; done += next.size) {
        find_box(strided, skip + done, size - done, &next);
        rc = reorder_box(&next, to_row_major, packed + done);
    }
    return rc;
}

int ferry_boxes_to_row_major(const ferry_strided *strided, uint64_t skip, char *packed, size_t size)
{
    const int rc = reorder(strided, true, skip, packed, size);
    ferry_strided_flip_signs(strided, skip, packed, size);
    return rc;
}

int ferry_boxes_from_row_major(const ferry_strided *strided, uint64_t skip, char *packed,
                               size_t size)
{
    ferry_strided_flip_signs(strided, skip, packed, size);
    return reorder(strided, false, skip, packed, size);
}
