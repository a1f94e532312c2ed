/* An open checkpoint: its files, and which of them gives each tensor. */
#ifndef FERRY_CHECKPOINT_CHECKPOINT_H
#define FERRY_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/source.h"

typedef struct ferry_member {
    ferry_text name;
    const ferry_source *source;
    const ferry_header_tensor *tensor;
} ferry_member;

struct ferry_checkpoint {
    _Atomic unsigned references; /* The caller's and each read's. The files go with the caller's. */
    ferry_engine *engine;
    char *path;           /* Of the index, or of the only file. */
    ferry_source listing; /* The index's file, closed, if there is one. */
    ferry_shard_index index;
    ferry_source *sources;
    size_t source_count;
    ferry_name_map members, metadata;
    bool has_metadata;
    size_t absent_count;
    const ferry_listing *first_absent;
};

/* Drop a reference. */
void ferry_checkpoint_release(ferry_checkpoint *checkpoint);

/* The error for a tensor that is not where the index says. */
int ferry_checkpoint_refuse_listing(const ferry_checkpoint *checkpoint,
                                    const ferry_listing *listing);

/* The tensors that do not match their checksums. It starts zeroed. */
typedef struct ferry_damage {
    const char *path; /* Of the first. */
    const ferry_header_tensor *first;
    size_t count;
} ferry_damage;

void ferry_damage_compare(ferry_damage *damage, const ferry_source *source,
                          const ferry_header_tensor *tensor, uint32_t found);

/* 0 if there are none. */
int ferry_damage_report(const ferry_damage *damage);

#endif
