/* A small model, whose files are put together by hand, so that no writer's mistake can hide one. */
#ifndef TEST_FORGED_MODEL_H
#define TEST_FORGED_MODEL_H

#include "tensorferry.h"

enum { BIAS, NOTHING, MATRIX, LARGE, STEP, MODEL_TENSORS };
enum { ROWS = 300, COLUMNS = 170 };

typedef struct forged_tensor {
    const char *name, *dtype, *shape;
    size_t size;
} forged_tensor;

extern const forged_tensor model_tensors[MODEL_TENSORS];

/* What that tensor holds. */
const char *model_bytes(size_t tensor);

/* Tensors first to end, with the metadata {"from": path}, and perhaps checksums of version 1. */
void forge_file(const char *path, size_t first, size_t end, bool has_checksums);

/* The folder "model", with an index. Its first shard ends before LARGE. Both have checksums. */
void forge_folder(void);
#define FORGED_INDEX "model/model.safetensors.index.json"
#define FIRST_SHARD "model/a.safetensors"
#define SECOND_SHARD "model/b.safetensors"

/* Replace that index with one that lists more, such as ",\"x\":\"a.safetensors\"". */
void forge_index(const char *more, uint64_t total_size);

/* Flip a bit in a file. A negative offset counts from its end. */
void flip_bit_at(const char *path, int64_t offset);

ferry_checkpoint *open_checkpoint(ferry_engine *engine, const char *path, unsigned flags);

/* Read, and wait. */
int read_parts(ferry_checkpoint *checkpoint, const ferry_tensor_part *parts, size_t count);

#endif
