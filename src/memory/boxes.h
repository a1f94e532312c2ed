/*
 * Strided memory that only a copy engine can reach, where each copy costs a call. A range of its
 * row-major bytes is a few boxes. Each box moves in the order that it has in memory, which takes
 * the fewest copies, and the processor reorders it on the host.
 */
#ifndef FERRY_MEMORY_BOXES_H
#define FERRY_MEMORY_BOXES_H

#include "gpu/copier.h"
#include "memory/strided.h"

typedef int ferry_row_visitor(void *context, const ferry_rows *rows);

/* The copies that move [skip, skip + size) to or from packed, in memory's order. */
int ferry_boxes_visit(const ferry_strided *strided, char *data, uint64_t skip, char *packed,
                      size_t size, ferry_row_visitor *visit, void *context);

/* Turn what those copies brought into row-major bytes, as a gather gives them; and the reverse. */
int ferry_boxes_to_row_major(const ferry_strided *strided, uint64_t skip, char *packed,
                             size_t size);
int ferry_boxes_from_row_major(const ferry_strided *strided, uint64_t skip, char *packed,
                               size_t size);

#endif
