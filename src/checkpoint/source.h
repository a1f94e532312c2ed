/* One open file of a checkpoint: the I/O that the parsers leave out. */
#ifndef FERRY_CHECKPOINT_SOURCE_H
#define FERRY_CHECKPOINT_SOURCE_H

#include "checkpoint/header.h"
#include "checkpoint/kinds.h"
#include "checkpoint/shard_index.h"

typedef struct ferry_source {
    const char *path; /* Not copied. */
    ferry_file *file;
    uint64_t size;
    ferry_kind kind;
    char head[FERRY_HEAD_BYTES];
    char *text; /* What was parsed. */
    ferry_header header;
} ferry_source;

/* Open a file and see what kind it is. Destroy it even if this fails. */
int ferry_source_open(ferry_engine *engine, const char *path, ferry_source *source);

/* Whether it is named like a shard index, and is not plainly a checkpoint itself. */
bool ferry_source_is_index(const ferry_source *source);

int ferry_source_read_header(ferry_source *source, bool checks);

/* With its shards located. It points into the source. On failure there is nothing to destroy. */
int ferry_source_read_index(ferry_source *source, ferry_shard_index *index);

/* Wait for its reads and release the file, but keep what was parsed. */
void ferry_source_close(ferry_source *source);

void ferry_source_destroy(ferry_source *source);

#endif
