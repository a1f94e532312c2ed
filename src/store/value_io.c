#include "store/value_io.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "engine/api/group.h"
#include "engine/api/request.h"
#include "engine/api/submit.h"

int ferry_value_io_check(const ferry_segment *memory, bool is_destination)
{
    if (!memory)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL",
                                    is_destination ? "into" : "source");
    if (memory->offset)
        return ferry_argument_error(-EINVAL, NULL,
                                    "a store moves whole values, so the offset must be 0");
    if (memory->size > FERRY_MAX_OFFSET ||
        (memory->size && (!memory->data || (uintptr_t)memory->data > UINTPTR_MAX - memory->size)))
        return ferry_argument_error(-EINVAL, NULL, "there can't be %zu bytes at address %p",
                                    memory->size, memory->data);
    ferry_layout layout;
    int rc = ferry_sized_import(&layout, sizeof layout, memory->layout, "ferry_layout");
    if (rc < 0 || (!layout.item_size && !layout.dimensions))
        return rc;
    ferry_strided *strided;
    rc = ferry_strided_create(&layout, memory->size, is_destination, &strided);
    free(strided);
    return rc;
}

int ferry_value_io_start(ferry_engine *engine, ferry_intent intent, const ferry_place *place,
                         const ferry_segment *memory, ferry_request *put, ferry_request **request)
{
    size_t extent_count = 0;
    for (const ferry_extent *extent = place->extents; extent; extent = extent->next)
        extent_count++;
    ferry_request *group = ferry_group_create(engine, intent, extent_count, put);
    if (!group)
        return ferry_no_memory();

    /* What lies in a lost value's place may be another's bytes, so it is not even read. */
    const uint64_t total = put && ferry_request_has_failed(put) ? 0 : place->size;
    uint64_t done = 0, lead = place->lead;
    int rc = 0;
    for (const ferry_extent *extent = place->extents; extent && done < total;
         extent = extent->next) {
        const uint64_t size = ferry_min(extent->size - lead, total - done);
        ferry_request *part;
        const bool pads = intent != FERRY_READING && !extent->area->is_packed;
        rc = ferry_submit_slice(extent->area->file, pads ? FERRY_WRITING_PADDED : intent, memory,
                                (ferry_slice){done, size, extent->offset + lead}, &part);
        if (rc < 0)
            break;
        ferry_group_add(group, part);
        done += size;
        lead = 0;
    }
    if (rc < 0 && !done) {
        ferry_request_free(group);
        return rc;
    }
    ferry_group_start(group, rc);
    *request = group;
    return 0;
}
