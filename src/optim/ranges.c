/* Copying state out of an optimizer, and into it. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sized.h"
#include "optim/adamw.h"

typedef struct copying {
    const ferry_adamw *adamw;
    const ferry_adamw_range *ranges;
    const ferry_float_type *weight_types;
    bool inward;
} copying;

static int copy_chunk(void *context, const ferry_visit *visit)
{
    const copying *copy = context;
    for (size_t i = 0; i < visit->piece_count; i++) {
        const ferry_piece *piece = &visit->pieces[i];
        const ferry_adamw_range *range = &copy->ranges[piece->owner];
        const ferry_encoded_range encoded = {
            .format = visit->encoding->formats[range->part],
            .stored = visit->state[range->part],
            .first = piece->offset,
            .count = piece->count,
            .floats = range->data + (piece->first - range->first),
            .weight_type = copy->weight_types ? copy->weight_types[piece->owner] : FERRY_FLOAT32};
        ferry_encoded_copy(copy->adamw->kernel, &encoded, copy->inward);
    }
    return 0;
}

static int plan_range(const ferry_adamw *adamw, const ferry_adamw_range *range, size_t index,
                      ferry_pieces *pieces)
{
    int rc = ferry_adamw_check_parameter(adamw, range->parameter);
    if (rc < 0)
        return rc;
    if ((unsigned)range->part >= FERRY_ADAMW_PARTS || range->reserved ||
        (range->count && !range->data))
        return ferry_argument_error(
            -EINVAL, NULL, "range %zu has an unknown part, no memory, or reserved set", index);
    const ferry_chunk_map *map = &adamw->pipeline.chunk_map;
    const uint64_t elements = map->parameters[range->parameter].elements;
    if (range->first > elements || range->count > elements - range->first)
        return ferry_argument_error(-EINVAL, NULL,
                                    "parameter %zu has %" PRIu64 " elements, too few for %" PRIu64
                                    " from %" PRIu64 " on",
                                    range->parameter, elements, range->count, range->first);
    return ferry_chunk_map_cut(map, range->parameter, range->first, range->count, index,
                               1U << range->part, pieces);
}

int ferry_adamw_copy(ferry_adamw *adamw, const ferry_adamw_range *ranges,
                     const ferry_float_type *weight_types, size_t count, bool inward,
                     const ferry_adamw_hooks *hooks)
{
    copying copy = {adamw, ranges, weight_types, inward};
    if (count && !copy.ranges)
        return ferry_argument_error(-EINVAL, NULL, "the array of ranges is NULL");
    ferry_adamw_hooks known;
    int rc = ferry_sized_import(&known, sizeof known, hooks, "ferry_adamw_hooks");
    if (rc < 0 || (rc = ferry_adamw_enter(adamw)) < 0)
        return rc;

    ferry_pieces pieces = {0};
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = plan_range(adamw, &copy.ranges[i], i, &pieces);
    if (rc == 0) {
        ferry_pieces_sort(&pieces);
        rc = ferry_adamw_run(adamw, &(ferry_pass){&pieces, copy_chunk, &copy, inward, &known});
    }
    free(pieces.items);
    return ferry_adamw_leave(adamw, rc);
}

int ferry_adamw_read(ferry_adamw *adamw, const ferry_adamw_range *ranges, size_t count,
                     const ferry_adamw_hooks *hooks)
{
    return ferry_adamw_copy(adamw, ranges, NULL, count, false, hooks);
}

int ferry_adamw_write(ferry_adamw *adamw, const ferry_adamw_range *ranges, size_t count,
                      const ferry_adamw_hooks *hooks)
{
    return ferry_adamw_copy(adamw, ranges, NULL, count, true, hooks);
}
