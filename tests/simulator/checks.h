/* What the workloads share: memory to move, and the promises that hold for all of them. */
#ifndef SIMULATOR_CHECKS_H
#define SIMULATOR_CHECKS_H

#include "tensorferry.h"

/* Random bytes at a random address, between margins that must never change. */
typedef struct piece {
    char *data;
    size_t size;
    char *allocation;
} piece;

/* Half of the time, the address lies at the same place in a page as offset. */
piece piece_make(size_t size, uint64_t offset);
void piece_free(piece *self);

/* A call may fail only once the drive has, and must then say why. Returns whether it worked. */
bool worked(int rc, const char *what);

/* As worked(), for a request that may have been cancelled. Returns its outcome. */
int outcome(ferry_request *request, bool was_cancelled, const piece *pieces, size_t count);

/* Now and then, let the workers get ahead of the caller. */
void dawdle(void);

/* Whether the close of a replacement, which has just given rc, got as far as the rename. */
bool was_published(int rc);

/* A save has ended with rc, and the path must hold these bytes. */
void check_save(int rc, const char *data, size_t size);

#endif
