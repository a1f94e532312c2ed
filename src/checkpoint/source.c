#include "checkpoint/source.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/format.h"

static int read_now(ferry_file *file, void *into, size_t size, uint64_t offset)
{
    ferry_request *request;
    int rc = ferry_read(file, into, size, offset, &request);
    if (rc == 0)
        rc = ferry_request_wait(request, FERRY_FOREVER);
    ferry_request_free(request);
    return rc;
}

static ferry_text head_of(const ferry_source *source)
{
    return (ferry_text){source->head, ferry_min(source->size, sizeof source->head)};
}

int ferry_source_open(ferry_engine *engine, const char *path, ferry_source *source)
{
    *source = (ferry_source){.path = path, .kind = FERRY_KIND_UNKNOWN};
    int rc = ferry_file_open(engine, path, FERRY_OPEN_SHARED, &source->file);
    if (rc == 0)
        rc = ferry_file_size(source->file, &source->size);
    if (rc == 0)
        rc = read_now(source->file, source->head, head_of(source).size, 0);
    if (rc == 0)
        source->kind = ferry_identify(head_of(source));
    return rc;
}

bool ferry_source_is_index(const ferry_source *source)
{
    const char *dot = strrchr(source->path, '.');
    return dot && strcasecmp(dot, ".json") == 0 && source->kind != FERRY_KIND_SAFETENSORS &&
           source->kind != FERRY_KIND_ZIP;
}

static int read_text(ferry_source *source, size_t size, uint64_t offset)
{
    if (!(source->text = malloc(size + 1)))
        return ferry_no_memory();
    source->text[size] = '\0';
    return read_now(source->file, source->text, size, offset);
}

int ferry_source_read_header(ferry_source *source, bool checks)
{
    size_t length;
    int rc = ferry_header_length(head_of(source), source->size, source->path, &length);
    if (rc == 0)
        rc = read_text(source, length, FERRY_LENGTH_BYTES);
    return rc < 0 ? rc
                  : ferry_header_parse(source->text, length, source->size, checks, source->path,
                                       &source->header);
}

int ferry_source_read_index(ferry_source *source, ferry_shard_index *index)
{
    *index = (ferry_shard_index){0};
    int rc = ferry_shard_index_check_head(head_of(source), source->size, source->path);
    if (rc == 0)
        rc = read_text(source, source->size, 0);
    if (rc == 0)
        rc = ferry_shard_index_parse(source->text, source->size, source->path, index);
    if (rc == 0 && (rc = ferry_shard_index_locate(index, source->path)) < 0)
        ferry_shard_index_destroy(index);
    return rc;
}

void ferry_source_close(ferry_source *source)
{
    ferry_file_free(source->file);
    source->file = NULL;
}

void ferry_source_destroy(ferry_source *source)
{
    ferry_source_close(source);
    ferry_header_destroy(&source->header);
    free(source->text);
    source->text = NULL;
}
