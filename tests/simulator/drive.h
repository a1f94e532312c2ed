/*
 * A backend that reorders, delays, shortens and fails requests, and insists on the alignment of
 * direct I/O. The bytes lie in real files, and it records which of them have been synced.
 */
#ifndef SIMULATOR_DRIVE_H
#define SIMULATOR_DRIVE_H

#include "tensorferry.h"

/* An engine with random options, on a drive with a random temper. */
ferry_engine *drive_start(void);
void drive_end(ferry_engine *engine);

/* Whether the drive has failed anything. Until it has, nothing may go wrong. */
bool drive_has_failed(void);
void drive_stop_failing(void);

/* Whether a request on the drive still points into this memory. */
bool drive_is_using(const void *data, size_t size);

/* Make a file that would survive a power cut. */
void drive_put(const char *path, const void *data, size_t size);

/* The file's bytes as they are now. Release with free(). */
char *drive_get(const char *path, size_t *size);

/* Whether a power cut now would leave the path as it is. */
bool drive_is_durable(const char *path);

#endif
