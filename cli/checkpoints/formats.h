/* Telling safetensors, which this program reads, from the formats that need Python. */
#ifndef CLI_CHECKPOINTS_FORMATS_H
#define CLI_CHECKPOINTS_FORMATS_H

#include <stdbool.h>

#include <tensorferry.h>

bool is_folder(const char *path);

/** Whether a file in a folder is named like part of a checkpoint from torch. */
bool is_named_for_torch(const char *name);

/** Whether it is a file from torch.save, or an index of those. An unreadable one is not. */
bool file_needs_python(const char *path);

/** As ferry_checkpoint_open(), for a model with any number of shards. */
int open_checkpoint(const char *path, ferry_checkpoint **checkpoint);

#endif
