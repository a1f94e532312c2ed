/*
 * A sharded model that takes the place of the one in its folder. Readers take model.safetensors if
 * it is there, and otherwise the index. So one rename or unlink changes the model, and no file
 * that they can reach is touched before it.
 */
#ifndef FERRY_CHECKPOINT_WRITE_SHARDS_H
#define FERRY_CHECKPOINT_WRITE_SHARDS_H

#include <limits.h>

#include "checkpoint/write/file.h"
#include "os/mount.h"

typedef struct ferry_shards {
    ferry_destination to; /* Its path is the folder's. */
    int directory;
    bool was_made;
    ferry_mount_abilities can;
    uint32_t token;          /* In the names of shards that can't have the usual ones. */
    ferry_shard_name *names; /* What each shard is called now. */
    size_t count;
    bool is_reachable; /* Readers may find the new shards, so they must stay. */
    ferry_save_info shard_info;
    char member[PATH_MAX];
} ferry_shards;

/* Make the folder if it is missing. Follow it with ferry_shards_close(), on failure too. */
int ferry_shards_open(ferry_shards *folder, const ferry_destination *to);

/* Where the next shard goes. That holds until the next call. */
int ferry_shards_add(ferry_shards *folder, ferry_destination *shard);

/* Make the shards the folder's model, and remove the old one. Only the feed's poll is used. */
int ferry_shards_commit(ferry_shards *folder, const ferry_items *items, const ferry_feed *feed);

/* With cleans_up, remove the shards unless they were committed. */
void ferry_shards_close(ferry_shards *folder, bool cleans_up);

#endif
