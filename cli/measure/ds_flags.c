#include "measure/ds_flags.h"

#include <stdlib.h>
#include <string.h>

#include "common/complain.h"
#include "common/text.h"

static workload *work_of(void *given)
{
    return &((ds_options *)given)->work;
}

static bool parse_number(const char *text, unsigned most, unsigned *number)
{
    unsigned long long value = strtoull(text, NULL, 10);
    *number = (unsigned)value;
    return *text && !text[strspn(text, "0123456789")] && value <= most;
}

static const char *add_directory(ds_options *given, const char *path, unsigned gpu)
{
    if (given->directory_count == MOST_DIRECTORIES)
        return "there may be at most 1024 directories";
    given->gpus[given->directory_count] = gpu;
    given->directories[given->directory_count++] = (char *)path;
    return NULL;
}

static const char *set_folder(const flag *self, void *given, const char *text)
{
    (void)self;
    return add_directory(given, text, 0);
}

static const char *set_nvme_dir(const flag *self, void *target, const char *text)
{
    (void)self;
    ds_options *given = target;
    given->maps_gpus |= given->directory_count > 0;
    return add_directory(given, text, (unsigned)given->directory_count);
}

static const char *set_mapping(const flag *self, void *target, const char *text)
{
    (void)self;
    ds_options *given = target;
    char *colon = strrchr(text, ':');
    unsigned gpu;
    if (!colon || !parse_number(colon + 1, MOST_DIRECTORIES, &gpu))
        return "expected a directory, a colon and a GPU's number, such as /mnt/nvme0:0";
    *colon = '\0'; /* It is in argv. */
    given->maps_gpus = true;
    return add_directory(given, text, gpu);
}

static const char *set_threads(const flag *self, void *given, const char *text)
{
    (void)self;
    return ferry_engine_options_set(&work_of(given)->engine, "threads", text) < 0
               ? ferry_last_error()->reason
               : NULL;
}

static const char *set_sequential(const flag *self, void *given, const char *text)
{
    bool on = false;
    const char *problem = flag_set_bool(self, &on, text);
    work_of(given)->engine.overlap_events = on ? FERRY_OFF : FERRY_ON;
    return problem;
}

static const char *set_warm_up(const flag *self, void *given, const char *text)
{
    (void)self;
    return parse_number(text, WORKLOAD_MOST_LOOPS, &work_of(given)->warm_up_loops)
               ? NULL
               : "expected a whole number from 0 to 1000000";
}

static const char *set_engine(const flag *self, void *given, const char *text)
{
    (void)self;
    (void)given;
    return strcmp(text, "aio_handle") == 0 || strcmp(text, "aio_basic") == 0
               ? NULL
               : "only tensorferry's engine is measured, in place of aio_handle or aio_basic";
}

static const char *set_nothing(const flag *self, void *given, const char *text)
{
    (void)given;
    uint64_t size;
    bool on;
    return self->placeholder ? flag_set_size(self, &size, text) : flag_set_bool(self, &on, text);
}

const flag ds_flags[] = {
    {"folder", "DIR", "a DIR", .set = set_folder},
    {"nvme-dir", "DIR...", "DIRs; with --gpu, each has the next GPU", .set = set_nvme_dir},
    {"folder-to-device-mapping", "DIR:GPU...", "DIRs, and the GPU that each has with --gpu",
     .set = set_mapping},
    {"io-size", "SIZE", "as --size, but for each DIR", flag_set_size,
     offsetof(ds_options, bytes_per_directory), WORKLOAD_MOST_BYTES},
    {"multi-process", "N", "--processes", flag_set_count, offsetof(ds_options, work.processes),
     WORKLOAD_MOST_PROCESSES},
    {"io-parallel", "N", "--threads", .set = set_threads},
    {"sequential-requests", NULL, "--no-overlap-events", .set = set_sequential},
    {"use-gds", NULL, "--gds", flag_set_bool, offsetof(ds_options, work.gds), 0},
    {"different-file-each-iteration", NULL, "--new-files", flag_set_bool,
     offsetof(ds_options, work.new_files), 0},
    {"no-read", NULL, "tune for writes alone; bench always reports both", flag_set_bool,
     offsetof(ds_options, skips[OPERATION_READ]), 0},
    {"no-write", NULL, "tune for reads alone", flag_set_bool,
     offsetof(ds_options, skips[OPERATION_WRITE]), 0},
    {"read", NULL, "--no-write", flag_set_bool, offsetof(ds_options, skips[OPERATION_WRITE]), 0},
    {"warmup-loops", "N", "bench's loops to warm up (1)", .set = set_warm_up},
    {"include-warmup-time", NULL, "bench times those loops too", flag_set_bool,
     offsetof(ds_options, times_warm_up), 0},
    {"engine", "NAME", "aio_handle or aio_basic: both are tensorferry", .set = set_engine},
    {"flush-page-cache", NULL, "no effect: reads are always cold", .set = set_nothing},
    {"use-accelerator-pin-memory", NULL, "no effect: the engine needs no pinned memory",
     .set = set_nothing},
    {"slow-bounce-buffer", NULL, "no effect: staging is pinned once", .set = set_nothing},
    {"fast-io-size", "SIZE", "no effect: it is for torch_fast_io", set_nothing, 0,
     WORKLOAD_MOST_BYTES},
    {"torch-legacy-save", NULL, "no effect: it is for torch_io", .set = set_nothing},
    {0},
};

int ds_options_apply(ds_options *given, const char *command, const command_line *line)
{
    workload *work = &given->work;
    for (size_t i = 0; i < line->operand_count; i++) {
        const char *problem = add_directory(given, line->operands[i], 0);
        if (problem)
            return complain(STATUS_USAGE, "%s", problem);
    }
    if (given->directory_count == 0)
        return complain(STATUS_USAGE, "%s needs a directory: tensorferry %s DIR", command, command);
    if (given->skips[OPERATION_READ] && given->skips[OPERATION_WRITE])
        return complain(STATUS_USAGE, "--no-read with --no-write leaves nothing to measure");
    if (given->bytes_per_directory > WORKLOAD_MOST_BYTES / given->directory_count)
        return complain(STATUS_USAGE, "--io-size over all directories may be at most %s",
                        text_of_size(WORKLOAD_MOST_BYTES).text);

    work->directories = given->directories;
    work->directory_count = given->directory_count;
    work->gpu_of_directory = given->maps_gpus ? given->gpus : NULL;
    work->gpu |= work->gds;
    if (given->bytes_per_directory)
        work->size_bytes = given->bytes_per_directory * given->directory_count;
    return STATUS_OK;
}
