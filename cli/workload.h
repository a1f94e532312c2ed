/* What to measure. */
#ifndef CLI_WORKLOAD_H
#define CLI_WORKLOAD_H

#include <tensorferry.h>

typedef enum operation { OPERATION_READ, OPERATION_WRITE, OPERATION_COUNT } operation;

typedef struct workload {
    char *const *directories;
    size_t directory_count;
    uint64_t size_bytes; /**< What each process moves in a loop, over all directories. */
    unsigned processes;
    unsigned loops;
    bool validate;
    bool unaligned;
    bool new_files;
    bool gpu; /**< The memory is on the GPU that has the process's number. */
    bool gds; /**< With gpu: insist on GPUDirect, rather than stage. */
    ferry_engine_options engine;
} workload;

const char *operation_name(operation which);

/** The part of each process's bytes that goes to one directory. */
uint64_t workload_share(const workload *work, size_t directory);

/** A lane is one process's work in one directory. */
size_t workload_lanes(const workload *work);

#endif
