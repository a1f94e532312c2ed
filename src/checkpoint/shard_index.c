#include "checkpoint/shard_index.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/plain_text.h"
#include "checkpoint/folder.h"
#include "checkpoint/format.h"
#include "checkpoint/json.h"
#include "checkpoint/kinds.h"
#include "checkpoint/quote.h"
#include "os/descriptor.h"

typedef struct parser {
    ferry_json json;
    const char *path;
    ferry_shard_index *index;
    ferry_name_map shards;
} parser;

int ferry_shard_index_check_head(ferry_text head, uint64_t file_size, const char *path)
{
    const ferry_kind kind = ferry_identify(head);
    if (kind != FERRY_KIND_JSON && kind != FERRY_KIND_UNKNOWN)
        return ferry_wrong_kind(path, kind, "a shard index");
    if (file_size > FERRY_MAX_HEADER_BYTES)
        return ferry_format_error(path, "a shard index may have %s bytes at most",
                                  ferry_commas(FERRY_MAX_HEADER_BYTES).text);
    return 0;
}

static int refuse_outsider(const char *path, ferry_text shard)
{
    return ferry_format_error(path, "the shard %s is not a file in the index's folder",
                              ferry_quote(shard).text);
}

/* Whether it names something below a folder. With out, which may be name, write it plainly. */
static bool normalize(const char *name, char *out)
{
    size_t used = 0;
    for (const char *part = name; *part;) {
        const size_t size = strcspn(part, "/");
        if (size == 2 && part[0] == '.' && part[1] == '.')
            return false;
        if (size > 1 || (size == 1 && *part != '.')) {
            if (out && used)
                out[used++] = '/';
            if (out)
                memmove(out + used, part, size);
            used += size;
        }
        part += size + (part[size] == '/');
    }
    if (out)
        out[used] = '\0';
    return used && *name != '/';
}

static int read_listing(parser *self)
{
    const ferry_text name = ferry_json_key(&self->json);
    ferry_text file;
    if (!ferry_json_string(&self->json, &file)) {
        const ferry_text source = ferry_json_skip(&self->json);
        return ferry_format_error(self->path, "the shard of %s is %s, not a name",
                                  ferry_quote(name).text, ferry_quote_json(source).text);
    }
    if (strlen(file.data) != file.size || !normalize(file.data, NULL))
        return refuse_outsider(self->path, file);
    normalize(file.data, (char *)file.data);

    const ferry_shard *shard = ferry_name_map_put(&self->shards, ferry_text_of(file.data));
    ferry_listing *listing = shard ? ferry_name_map_put(&self->index->listings, name) : NULL;
    if (!listing)
        return ferry_no_memory();
    if (listing->shard && listing->shard != shard->name.data)
        return ferry_format_error(self->path,
                                  "the shard index is not valid JSON: %s is given two values",
                                  ferry_quote(name).text);
    listing->shard = shard->name.data;
    return 0;
}

static int read_weight_map(parser *self)
{
    int rc = 0;
    for (bool more = ferry_json_enter(&self->json, '}'); more;
         more = rc == 0 && ferry_json_go_on(&self->json, '}'))
        rc = read_listing(self);
    return rc;
}

static void read_metadata(ferry_json *json, uint64_t *total_size)
{
    for (bool more = ferry_json_enter(json, '}'); more; more = ferry_json_go_on(json, '}'))
        if (!ferry_text_equals(ferry_json_key(json), ferry_text_of("total_size")) ||
            !ferry_json_count(json, total_size))
            ferry_json_skip(json);
}

static int read_members(parser *self)
{
    ferry_json *json = &self->json;
    int rc = 0;
    bool has_map = false;
    const bool is_object = ferry_json_peek(json) == '{';
    if (!is_object)
        ferry_json_skip(json);
    for (bool more = is_object && ferry_json_enter(json, '}'); more;
         more = rc == 0 && ferry_json_go_on(json, '}')) {
        const ferry_text key = ferry_json_key(json);
        const bool holds_object = ferry_json_peek(json) == '{';
        if (holds_object && ferry_text_equals(key, ferry_text_of("weight_map"))) {
            has_map = true;
            rc = read_weight_map(self);
        } else if (holds_object && ferry_text_equals(key, ferry_text_of("metadata"))) {
            read_metadata(json, &self->index->total_size);
        } else {
            ferry_json_skip(json);
        }
    }
    if (rc == 0)
        ferry_json_finish(json);
    if (json->fault)
        return ferry_format_error(self->path, "the shard index is not valid JSON: %s (line %zu)",
                                  json->fault, json->line);
    return has_map
               ? rc
               : ferry_format_error(self->path, "not a shard index: it has no weight_map object");
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const ferry_shard *)a)->name.data, ((const ferry_shard *)b)->name.data);
}

int ferry_shard_index_parse(char *text, size_t size, const char *path, ferry_shard_index *index)
{
    *index = (ferry_shard_index){.listings = FERRY_NAME_MAP_OF(ferry_listing)};
    /* Editors save in other encodings, and with a byte order mark. */
    if (ferry_is_wide_text(text, size) &&
        !(text = index->recoded = ferry_copy_as_utf8(text, &size)))
        return ferry_no_memory();
    const size_t mark = strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;

    parser self = {ferry_json_begin(text + mark, size - mark), path, index,
                   FERRY_NAME_MAP_OF(ferry_shard)};
    const int rc = read_members(&self);
    ferry_name_map_freeze(&self.shards);
    index->shards = self.shards.items;
    index->shard_count = self.shards.count;
    if (rc < 0)
        ferry_shard_index_destroy(index);
    else if (index->shard_count)
        qsort(index->shards, index->shard_count, sizeof *index->shards, compare_names);
    return rc;
}

/* transformers leaves the old index behind when it saves one file in place of shards. */
static bool has_single_file(const char *index_path)
{
    if (!ferry_ends_with(index_path, FERRY_INDEX_SUFFIX))
        return false;
    char *single = strndup(index_path, strlen(index_path) - strlen(FERRY_INDEX_SUFFIX));
    struct stat status;
    const bool found = single && FERRY_SYSCALL(stat(single, &status)) == 0;
    free(single);
    return found;
}

static int locate(ferry_shard *shard, const char *index_path)
{
    /* Links stay unresolved: those in a Hugging Face snapshot lead to a folder of hashes. */
    const char *slash = strrchr(index_path, '/');
    const size_t folder_size = slash ? (size_t)(slash + 1 - index_path) : 0;
    if (!(shard->path = malloc(folder_size + shard->name.size + 1)))
        return ferry_no_memory();
    memcpy(shard->path, index_path, folder_size);
    memcpy(shard->path + folder_size, shard->name.data, shard->name.size + 1);

    struct stat status;
    const int rc = FERRY_SYSCALL(stat(shard->path, &status));
    if (rc == -ENOENT)
        return FERRY_RECORD(FERRY_ERROR_FORMAT, rc, shard->path, FERRY_NO_OFFSET, false,
                            "%s names a missing shard%s", index_path,
                            has_single_file(index_path)
                                ? ". The folder also has the model as one file, which loads "
                                  "instead; if that is the newer, delete the index"
                                : "");
    if (rc < 0 && rc != -ENOTDIR && rc != -ENAMETOOLONG)
        return ferry_errno_error(rc, shard->path, "cannot open");
    return rc == 0 && S_ISREG(status.st_mode) ? 0 : refuse_outsider(index_path, shard->name);
}

int ferry_shard_index_locate(ferry_shard_index *index, const char *path)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < index->shard_count; i++)
        rc = locate(&index->shards[i], path);
    return rc;
}

const ferry_shard *ferry_shard_of(const ferry_shard_index *index, const ferry_listing *listing)
{
    const ferry_shard wanted = {.name.data = listing->shard};
    return bsearch(&wanted, index->shards, index->shard_count, sizeof wanted, compare_names);
}

void ferry_shard_index_destroy(ferry_shard_index *index)
{
    for (size_t i = 0; i < index->shard_count; i++)
        free(index->shards[i].path);
    free(index->shards);
    free(index->recoded);
    ferry_name_map_destroy(&index->listings);
    *index = (ferry_shard_index){0};
}
