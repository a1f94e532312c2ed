/* The steps under the public calls, for a binding whose tensors come a piece at a time. */
#ifndef FERRY_CHECKPOINT_WRITE_WRITER_H
#define FERRY_CHECKPOINT_WRITE_WRITER_H

#include "checkpoint/write/feed.h"

/* As ferry_checkpoint_writer_open(), but nothing on disk is touched or tried yet. */
int ferry_checkpoint_writer_create(ferry_engine *engine, const char *path,
                                   const ferry_checkpoint_write_options *options,
                                   ferry_checkpoint_writer **writer);

/* Add all of these tensors or none, without their data. A refusal does not fail the writer. */
int ferry_checkpoint_writer_declare(ferry_checkpoint_writer *writer, const ferry_tensor *tensors,
                                    size_t count);

/* Write the tensors that have been declared since the last time. With is_last, also publish. */
int ferry_checkpoint_writer_feed(ferry_checkpoint_writer *writer, const ferry_feed *feed,
                                 bool is_last);

#endif
