/* What to measure. */
#ifndef CLI_MEASURE_WORKLOAD_H
#define CLI_MEASURE_WORKLOAD_H

#include <tensorferry.h>

#include "common/json.h"

typedef enum operation { OPERATION_READ, OPERATION_WRITE, OPERATION_COUNT } operation;

/* Together these keep every total of bytes within 64 bits. */
#define WORKLOAD_MOST_BYTES (UINT64_C(1000) << 40)
enum { WORKLOAD_MOST_PROCESSES = 1024, WORKLOAD_MOST_LOOPS = 1000000 };

typedef struct workload {
    char *const *directories;
    size_t directory_count;
    uint64_t size_bytes; /**< What each process moves in a loop, over all directories. */
    unsigned processes;
    unsigned loops;
    unsigned warm_up_loops;
    bool validate;
    bool unaligned;
    bool new_files;
    bool gpu; /**< The memory is on the GPU that has the process's number. */
    bool gds; /**< With gpu: insist on GPUDirect, rather than stage. */
    const unsigned *gpu_of_directory; /**< If not NULL, this picks the GPU instead. */
    ferry_engine_options engine;
} workload;

const char *operation_name(operation which);

/** The part of each process's bytes that goes to one directory. */
uint64_t workload_share(const workload *work, size_t directory);

/** A client is one process's work in one directory. */
size_t workload_clients(const workload *work);

/** The "workload" member of a report. */
void workload_write_json(json_writer *json, const workload *work);

#endif
