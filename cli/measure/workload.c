#include "measure/workload.h"

enum { ALIGNED_BYTES = 4096 };

const char *operation_name(operation which)
{
    return which == OPERATION_READ ? "read" : "write";
}

uint64_t workload_share(const workload *work, size_t directory)
{
    /* Whole blocks where each can have one, so that splitting adds no unaligned edges. */
    size_t count = work->directory_count;
    uint64_t unit = work->size_bytes / count >= ALIGNED_BYTES ? ALIGNED_BYTES : 1;
    uint64_t units = work->size_bytes / unit;
    uint64_t share = (units / count + (directory < units % count)) * unit;
    return directory == count - 1 ? share + work->size_bytes % unit : share;
}

size_t workload_clients(const workload *work)
{
    return work->processes * work->directory_count;
}

void workload_write_json(json_writer *json, const workload *work)
{
    json_begin_object(json, "workload");
    json_begin_array(json, "directories");
    for (size_t i = 0; i < work->directory_count; i++)
        json_string(json, NULL, work->directories[i]);
    json_end_array(json);
    json_integer(json, "size", work->size_bytes);
    json_integer(json, "processes", work->processes);
    json_integer(json, "loops", work->loops);
    json_bool(json, "validate", work->validate);
    json_bool(json, "unaligned", work->unaligned);
    json_bool(json, "new_files", work->new_files);
    json_bool(json, "gpu", work->gpu);
    json_bool(json, "gds", work->gds);
    json_end_object(json);
}
