/*
 * One worker's staging memory, lent out in runs of 4 KiB units, so that small blocks
 * can fill a deep queue. Not thread-safe.
 */
#ifndef FERRY_MEMORY_STAGING_H
#define FERRY_MEMORY_STAGING_H

#include <stddef.h>
#include <stdint.h>

typedef struct ferry_staging {
    char *memory;
    size_t units;
    uint64_t *taken; /* A bit for each unit. */
    size_t bytes_in_use;
} ferry_staging;

int ferry_staging_init(ferry_staging *staging, size_t size);
void ferry_staging_destroy(ferry_staging *staging);
/* Releases it in a forked child, which does not inherit the memory. */
void ferry_staging_forget(ferry_staging *staging);

/* The lowest free run, so that light use touches little memory; NULL if there is none now. */
char *ferry_staging_take(ferry_staging *staging, size_t size);
void ferry_staging_give_back(ferry_staging *staging, const char *run, size_t size);

#endif
