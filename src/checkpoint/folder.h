/* Finding the model in a folder. */
#ifndef FERRY_CHECKPOINT_FOLDER_H
#define FERRY_CHECKPOINT_FOLDER_H

#include <stdbool.h>
#include <stddef.h>

/* All but the hidden ones, sorted. */
typedef struct ferry_folder {
    char **names;
    size_t count;
} ferry_folder;

/* On failure there is nothing to destroy. */
int ferry_folder_list(const char *path, ferry_folder *folder);
void ferry_folder_destroy(ferry_folder *folder);

/* The index or the file to open: path itself, unless it is a folder. Release with free(). */
int ferry_find_model(const char *path, char **found);

/* An unfinished download can leave some numbered shards, and no index to miss the others. */
int ferry_refuse_missing_shards(const char *path, char *const *names, size_t count);

/* NULL if memory is short. Release with free(). */
char *ferry_join_path(const char *folder, const char *name);

bool ferry_ends_with(const char *name, const char *suffix);

#endif
