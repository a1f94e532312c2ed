/* What the engine's clients can do with a file, beyond the public calls. */
#ifndef FERRY_ENGINE_API_FILE_H
#define FERRY_ENGINE_API_FILE_H

#include "tensorferry.h"

/* A private file with no name. Its errors name the directory. End it with ferry_file_free(). */
int ferry_file_open_unnamed(ferry_engine *engine, const char *directory, ferry_file **file);

/* For one opened with FERRY_OPEN_ATOMIC: if its rename is refused after all, copy it into place. */
void ferry_file_allow_copying(ferry_file *file);

/* They hold while the file is open. */
typedef struct ferry_file_facts {
    const char *path;
    int fd;
    uint64_t unit; /* In which it is written without reading, and has disk space. */
} ferry_file_facts;
ferry_file_facts ferry_file_get_facts(const ferry_file *file);

/* Give disk space to a range of an unnamed file that lies in a hole, or starts at the end. */
int ferry_file_allocate(ferry_file *file, uint64_t offset, uint64_t size);

/* 0, or the failure that every sync and close will report. */
int ferry_file_check_sticky_error(const ferry_file *file);

#endif
