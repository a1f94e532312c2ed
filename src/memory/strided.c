#include "memory/strided.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"

typedef struct ferry_axis axis;

/* A transpose goes by tiles, so that each cache line is fetched once. */
enum { TILE_ROWS = 64, TILE_COLUMNS = 8 };

static uint64_t magnitude(int64_t stride)
{
    return stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
}

static int check(const ferry_layout *layout, size_t size)
{
    if (layout->item_size == 0 || layout->dimensions > FERRY_MAX_DIMENSIONS ||
        (layout->dimensions && (!layout->shape || !layout->strides)))
        return ferry_argument_error(
            -EINVAL, NULL,
            "a layout needs an item size, and a shape and strides of at most %d "
            "dimensions",
            FERRY_MAX_DIMENSIONS);
    if (layout->item_size < 64 && layout->sign_bytes >> layout->item_size)
        return ferry_argument_error(-EINVAL, NULL, "a layout's sign_bytes lie outside its items");

    uint64_t bytes = layout->item_size, reach = 0;
    bool absurd = false, empty = false;
    for (size_t i = 0; i < layout->dimensions; i++) {
        uint64_t length = (uint64_t)layout->shape[i], step;
        empty |= length == 0;
        absurd |= __builtin_mul_overflow(bytes, length, &bytes) || layout->shape[i] < 0;
        if (length > 1)
            absurd |= __builtin_mul_overflow(magnitude(layout->strides[i]), length, &step) ||
                      __builtin_add_overflow(reach, step, &reach) || reach > FERRY_MAX_OFFSET;
    }
    if (empty ? size != 0 : absurd || bytes != size)
        return ferry_argument_error(-EINVAL, NULL,
                                    "a layout does not describe its segment's %zu bytes", size);
    return 0;
}

/* Sufficient, not necessary; every slice or permutation of a dense array passes. */
static bool items_are_apart(const axis *axes, size_t count, size_t run)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t inner_reach = run;
        for (size_t j = 0; j < count; j++)
            if (j != i && magnitude(axes[j].stride) <= magnitude(axes[i].stride))
                inner_reach += magnitude(axes[j].stride) * (uint64_t)(axes[j].length - 1);
        if (magnitude(axes[i].stride) < inner_reach)
            return false;
    }
    return true;
}

int ferry_strided_create(const ferry_layout *layout, size_t size, bool is_destination,
                         ferry_strided **strided)
{
    *strided = NULL;
    if (!layout->item_size && !layout->dimensions && !layout->sign_bytes)
        return 0;
    int rc = check(layout, size);
    if (rc < 0 || size == 0)
        return rc;

    axis axes[FERRY_MAX_DIMENSIONS];
    size_t count = 0, run = layout->item_size;
    for (size_t i = 0; i < layout->dimensions; i++) {
        axis next = {layout->shape[i], layout->strides[i]};
        if (next.length == 1)
            continue;
        if (count && axes[count - 1].stride == next.stride * next.length)
            next.length *= axes[--count].length;
        axes[count++] = next;
    }
    if (count && axes[count - 1].stride == (int64_t)run)
        run *= (size_t)axes[--count].length;
    if (count == 0 && !layout->sign_bytes)
        return 0;
    if (is_destination && !items_are_apart(axes, count, run))
        return ferry_argument_error(
            -EINVAL, NULL, "the destination's items overlap in memory, as a broadcast's do");
    if (count == 0)
        axes[count++] = (axis){1, 0};

    *strided = malloc(sizeof **strided + count * sizeof *axes);
    if (!*strided)
        return ferry_no_memory();
    **strided = (ferry_strided){layout->item_size, layout->sign_bytes, run, count};
    memcpy((*strided)->axes, axes, count * sizeof *axes);
    return 0;
}

static inline __attribute__((always_inline)) void copy_runs_of(size_t run, char *to,
                                                               int64_t to_step, const char *from,
                                                               int64_t from_step, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, run);
}

static inline __attribute__((always_inline)) void
copy_row(bool gathering, char *data, int64_t stride, char *packed, size_t run, int64_t count)
{
    char *to = gathering ? packed : data, *from = gathering ? data : packed;
    int64_t to_step = gathering ? (int64_t)run : stride;
    int64_t from_step = gathering ? stride : (int64_t)run;
    /* With a constant size, each memcpy becomes one move. */
    if (run == 4)
        copy_runs_of(4, to, to_step, from, from_step, count);
    else if (run == 2)
        copy_runs_of(2, to, to_step, from, from_step, count);
    else if (run == 8)
        copy_runs_of(8, to, to_step, from, from_step, count);
    else if (run == 1)
        copy_runs_of(1, to, to_step, from, from_step, count);
    else
        copy_runs_of(run, to, to_step, from, from_step, count);
}

static void copy_tiles(bool gathering, char *data, axis rows, axis columns, char *packed,
                       size_t run)
{
    for (int64_t top = 0; top < rows.length; top += TILE_ROWS) {
        int64_t bottom = (int64_t)ferry_min(top + TILE_ROWS, rows.length);
        for (int64_t left = 0; left < columns.length; left += TILE_COLUMNS) {
            int64_t width = (int64_t)ferry_min(TILE_COLUMNS, columns.length - left);
            for (int64_t row = top; row < bottom; row++)
                copy_row(gathering, data + row * rows.stride + left * columns.stride,
                         columns.stride, packed + (row * columns.length + left) * run, run, width);
        }
    }
}

/* The largest rectangle of runs that starts at byte skip and fits in size bytes. */
typedef struct {
    char *data;
    size_t run;
    axis rows, columns;
} patch;

static patch patch_at(const ferry_strided *strided, char *data, uint64_t skip, size_t size)
{
    const size_t run = strided->run, last = strided->axis_count - 1;
    const axis *axes = strided->axes;
    int64_t index[FERRY_MAX_DIMENSIONS] = {0};
    uint64_t rest = skip / run;
    for (size_t i = last + 1; i-- > 0; rest /= (uint64_t)axes[i].length) {
        index[i] = (int64_t)(rest % (uint64_t)axes[i].length);
        data += index[i] * axes[i].stride;
    }
    const size_t into_run = skip % run, row_bytes = run * (size_t)axes[last].length;
    if (into_run || size < run)
        return (patch){data + into_run, ferry_min(size, run - into_run), {1, 0}, {1, 0}};
    patch found = {data, run, {1, 0}, axes[last]};
    if (last == 0 || index[last] || size < row_bytes)
        found.columns.length = (int64_t)ferry_min(size / run, axes[last].length - index[last]);
    else
        found.rows =
            (axis){(int64_t)ferry_min(size / row_bytes, axes[last - 1].length - index[last - 1]),
                   axes[last - 1].stride};
    return found;
}

static void copy(bool gathering, const ferry_strided *strided, char *data, uint64_t skip,
                 char *packed, size_t size)
{
    for (size_t done = 0; done < size;) {
        const patch next = patch_at(strided, data, skip + done, size - done);
        const size_t row_bytes = next.run * (size_t)next.columns.length;
        if (next.rows.length > 1 && magnitude(next.rows.stride) < magnitude(next.columns.stride))
            copy_tiles(gathering, next.data, next.rows, next.columns, packed + done, next.run);
        else
            for (int64_t row = 0; row < next.rows.length; row++)
                copy_row(gathering, next.data + row * next.rows.stride, next.columns.stride,
                         packed + done + row * row_bytes, next.run, next.columns.length);
        done += (size_t)next.rows.length * row_bytes;
    }
}

void ferry_strided_extent(const ferry_strided *strided, int64_t *lowest, int64_t *end)
{
    *lowest = 0;
    *end = (int64_t)strided->run;
    for (const axis *each = strided->axes; each < strided->axes + strided->axis_count; each++)
        *(each->stride < 0 ? lowest : end) += each->stride * (each->length - 1);
}

void ferry_strided_flip_signs(const ferry_strided *strided, uint64_t skip, char *packed,
                              size_t size)
{
    const size_t item = strided->item_size;
    for (uint64_t left = strided->sign_bytes; left; left &= left - 1)
        for (size_t i = ((size_t)__builtin_ctzll(left) + item - skip % item) % item; i < size;
             i += item)
            ((unsigned char *)packed)[i] ^= 0x80;
}

void ferry_strided_gather(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                          size_t size)
{
    copy(true, strided, data, skip, packed, size);
    ferry_strided_flip_signs(strided, skip, packed, size);
}

void ferry_strided_scatter(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                           size_t size)
{
    ferry_strided_flip_signs(strided, skip, packed, size);
    copy(false, strided, data, skip, packed, size);
}

int ferry_strided_copy(const ferry_strided *into_layout, char *into, const ferry_strided *layout,
                       char *source, size_t size)
{
    const size_t step = ferry_min(size, FERRY_MIB);
    char *packed = malloc(step + 1);
    if (!packed)
        return ferry_no_memory();
    for (size_t done = 0; done < size; done += step) {
        const size_t next = ferry_min(step, size - done);
        if (layout)
            ferry_strided_gather(layout, source, done, packed, next);
        else
            memcpy(packed, source + done, next);
        if (into_layout)
            ferry_strided_scatter(into_layout, into, done, packed, next);
        else
            memcpy(into + done, packed, next);
    }
    free(packed);
    return 0;
}
