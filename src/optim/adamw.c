#include "optim/adamw.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "os/process.h"
#include "store/reservation.h"

#define DEFAULT_MEMORY_LIMIT (256 * FERRY_MIB)

int ferry_adamw_create(ferry_store *store, const ferry_adamw_options *given, ferry_adamw **out)
{
    if (out)
        *out = NULL;
    if (!store || !out)
        return ferry_argument_error(-EINVAL, NULL,
                                    "the store and the place for the result can't be NULL");
    ferry_adamw_options options;
    int rc = ferry_sized_import(&options, sizeof options, given, "ferry_adamw_options");
    if (rc < 0)
        return rc;
    if (options.reserved)
        return ferry_argument_error(-EINVAL, NULL, "ferry_adamw_options.reserved must be zero");

    ferry_adamw *adamw = calloc(1, sizeof *adamw);
    if (!adamw)
        return ferry_no_memory();
    ferry_pipeline_init(&adamw->pipeline, store,
                        options.memory_limit ? options.memory_limit : DEFAULT_MEMORY_LIMIT);
    adamw->kernel = ferry_kernel_best();
    adamw->threads = options.threads ? options.threads : ferry_processor_count();
    *out = adamw;
    return 0;
}

const char *ferry_adamw_kernel(void)
{
    return ferry_kernel_best()->name;
}

size_t ferry_adamw_chunk_elements(const ferry_adamw *adamw)
{
    return adamw ? adamw->pipeline.chunk_map.chunk_elements : 0;
}

int ferry_adamw_enter(ferry_adamw *adamw)
{
    if (!adamw)
        return ferry_argument_error(-EINVAL, NULL, "the optimizer is NULL");
    if (atomic_exchange(&adamw->is_busy, true))
        return ferry_system_error(-EBUSY, NULL, "the optimizer is in the middle of another call");
    return 0;
}

int ferry_adamw_leave(ferry_adamw *adamw, int rc)
{
    adamw->is_busy = false;
    return rc;
}

int ferry_adamw_parts_for(ferry_float_type type, unsigned flags)
{
    if ((unsigned)type > FERRY_FLOAT16)
        return ferry_argument_error(-EINVAL, NULL, "%d is not a ferry_float_type", (int)type);
    if (flags & ~(unsigned)(FERRY_ADAMW_AMSGRAD | FERRY_ADAMW_MAXIMIZE | FERRY_ADAMW_FORGET))
        return ferry_argument_error(-EINVAL, NULL, "unknown flags in %#x", flags);
    return 1 << FERRY_ADAMW_EXP_AVG | 1 << FERRY_ADAMW_EXP_AVG_SQ |
           (flags & FERRY_ADAMW_AMSGRAD ? 1 << FERRY_ADAMW_MAX_EXP_AVG_SQ : 0) |
           (type == FERRY_FLOAT32 ? 0 : 1 << FERRY_ADAMW_MASTER_WEIGHT);
}

int ferry_adamw_check_parameter(const ferry_adamw *adamw, size_t parameter)
{
    const size_t count = adamw->pipeline.chunk_map.parameter_count;
    if (parameter >= count)
        return ferry_argument_error(-EINVAL, NULL, "there is no parameter %zu: %zu have been added",
                                    parameter, count);
    return 0;
}

int ferry_adamw_run(ferry_adamw *adamw, const ferry_pass *pass)
{
    if (adamw->is_damaged)
        return ferry_system_error(-ENOTRECOVERABLE, NULL,
                                  "an earlier failure left the optimizer's state half updated");
    int rc = ferry_pipeline_acquire_buffers(&adamw->pipeline);
    if (rc < 0)
        return rc;
    rc = ferry_pipeline_run(&adamw->pipeline, pass);
    adamw->is_damaged = rc < 0 && pass->writes_back;
    return rc;
}

static int add(ferry_adamw *adamw, const uint64_t *elements, size_t count, int parts,
               const ferry_encoding *encoding)
{
    if (count && !elements)
        return ferry_argument_error(-EINVAL, NULL, "the array of sizes is NULL");
    uint64_t total;
    int rc = ferry_chunk_map_measure(elements, count, encoding, &total);
    if (rc < 0)
        return rc;
    ferry_chunk_map *map = &adamw->pipeline.chunk_map;
    int64_t bytes = 0;
    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++)
        if (parts >> part & 1)
            bytes += (int64_t)ferry_chunk_map_bytes(map, encoding->formats[part], total);
    rc = ferry_store_reserve_more(adamw->pipeline.store, bytes);
    if (rc < 0)
        return rc;
    adamw->reserved_bytes += bytes;
    return ferry_chunk_map_add(map, elements, count, encoding);
}

int ferry_adamw_add(ferry_adamw *adamw, const uint64_t *elements, size_t count,
                    ferry_float_type type, unsigned flags)
{
    return ferry_adamw_add_encoded(adamw, elements, count, type, flags, "float32");
}

int ferry_adamw_add_encoded(ferry_adamw *adamw, const uint64_t *elements, size_t count,
                            ferry_float_type type, unsigned flags, const char *encoding)
{
    const ferry_encoding *found = ferry_encoding_named(encoding);
    if (!found)
        return ferry_argument_error(-EINVAL, NULL, "no encoding is called %s", encoding);
    const int parts = ferry_adamw_parts_for(type, flags);
    int rc = parts < 0 ? parts : ferry_adamw_enter(adamw);
    return rc < 0 ? rc : ferry_adamw_leave(adamw, add(adamw, elements, count, parts, found));
}

int ferry_adamw_reset(ferry_adamw *adamw)
{
    int rc = ferry_adamw_enter(adamw);
    if (rc < 0)
        return rc;
    ferry_chunk_map *map = &adamw->pipeline.chunk_map;
    for (size_t i = 0; i < map->chunk_count; i++)
        map->chunks[i].stored = 0;
    adamw->is_damaged = false;
    return ferry_adamw_leave(adamw, 0);
}

void ferry_adamw_free(ferry_adamw *adamw)
{
    if (!adamw)
        return;
    /* The store may be closed, and lacks some keys. Neither may hide the caller's last error. */
    ferry_error *last = ferry_error_save();
    ferry_pipeline_destroy(&adamw->pipeline);
    (void)ferry_store_reserve_more(adamw->pipeline.store, -adamw->reserved_bytes);
    if (last)
        ferry_error_restore(last, last->code);
    free(last);
    free(adamw);
}
