/* Writing over a target, where it can't be replaced. */
#ifndef FERRY_OS_IN_PLACE_H
#define FERRY_OS_IN_PLACE_H

#include "os/target.h"

/* Empty the target, or make it, and return its descriptor. */
int ferry_in_place_open(ferry_target *target);

/*
 * Open the target as it is, and keep other claims off it until the descriptor is closed. Returns
 * that, -EAGAIN if another save has the file or has changed it, or -errno. Not recorded.
 */
int ferry_in_place_claim(const ferry_target *target);

/* Take back what can be of a save that failed: a file that it made, or an empty one's bytes. */
void ferry_in_place_undo(const ferry_target *target);

/* Write all of an open file over the target, in order. */
int ferry_in_place_copy(ferry_target *target, int source, bool durable);

#endif
