/* tensorferry inspect: what a checkpoint holds, from its headers alone. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "checkpoint/dtypes.h"
#include "checkpoint/folder.h"
#include "checkpoints/formats.h"
#include "checkpoints/output.h"
#include "checkpoints/python.h"
#include "common/commands.h"
#include "common/complain.h"
#include "common/flags.h"
#include "common/json.h"
#include "common/text.h"

typedef struct total {
    uint64_t tensors, elements, bytes;
} total;

typedef struct contents {
    const char *path;
    const ferry_checkpoint *checkpoint;
    ferry_checkpoint_info info;
    total all, by_dtype[FERRY_DTYPE_COUNT];
    uint64_t checksummed;
    int shape_width;
} contents;

typedef struct shape_text {
    char text[FERRY_MAX_DIMENSIONS * 21 + 3];
} shape_text;

static ferry_tensor_info tensor_at(const contents *self, size_t number)
{
    ferry_tensor_info tensor = {.struct_size = sizeof tensor};
    (void)ferry_checkpoint_get_tensor(self->checkpoint, number, &tensor);
    return tensor;
}

static shape_text shape_of(const ferry_tensor_info *tensor)
{
    shape_text shape = {"["};
    size_t used = 1;
    for (size_t i = 0; i < tensor->dimensions; i++)
        used += (size_t)snprintf(shape.text + used, sizeof shape.text - used, "%s%" PRId64,
                                 i ? ", " : "", tensor->shape[i]);
    shape.text[used] = ']';
    return shape;
}

static void add(total *sum, const ferry_tensor_info *tensor)
{
    uint64_t elements = 1;
    for (size_t i = 0; i < tensor->dimensions; i++)
        elements *= (uint64_t)tensor->shape[i];
    *sum = (total){sum->tensors + 1, sum->elements + elements, sum->bytes + tensor->size};
}

static void add_up(contents *self)
{
    enum { WIDEST_SHAPE = 32 };
    self->info.struct_size = sizeof self->info;
    (void)ferry_checkpoint_get_info(self->checkpoint, &self->info);
    self->shape_width = (int)strlen("shape");
    for (size_t i = 0; i < self->info.tensors; i++) {
        const ferry_tensor_info tensor = tensor_at(self, i);
        add(&self->all, &tensor);
        add(&self->by_dtype[ferry_dtype_find(tensor.dtype, strlen(tensor.dtype)) - ferry_dtypes],
            &tensor);
        self->checksummed += tensor.has_checksum;
        const int width = (int)strlen(shape_of(&tensor).text);
        if (width > self->shape_width && width <= WIDEST_SHAPE)
            self->shape_width = width;
    }
}

static bool is_all_checksummed(const contents *self)
{
    return self->checksummed && self->checksummed == self->all.tensors;
}

static void write_total(json_writer *json, const char *key, const total *sum)
{
    json_begin_object(json, key);
    json_integer(json, "tensors", sum->tensors);
    json_integer(json, "elements", sum->elements);
    json_integer(json, "bytes", sum->bytes);
    json_end_object(json);
}

static void write_tensor(json_writer *json, const ferry_tensor_info *tensor)
{
    json_begin_object(json, NULL);
    json_text(json, "name", tensor->name);
    json_string(json, "dtype", tensor->dtype);
    json_begin_array(json, "shape");
    for (size_t i = 0; i < tensor->dimensions; i++)
        json_integer(json, NULL, (uint64_t)tensor->shape[i]);
    json_end_array(json);
    json_integer(json, "bytes", tensor->size);
    json_end_object(json);
}

static void print_json(const contents *self)
{
    json_writer json = {.out = stdout};
    json_begin_object(&json, NULL);
    json_string(&json, "path", self->path);
    json_string(&json, "format", "safetensors");
    json_integer(&json, "files", self->info.files);
    json_begin_array(&json, "tensors");
    for (size_t i = 0; i < self->info.tensors; i++) {
        const ferry_tensor_info tensor = tensor_at(self, i);
        write_tensor(&json, &tensor);
    }
    json_end_array(&json);
    write_total(&json, "totals", &self->all);
    json_begin_object(&json, "dtypes");
    for (size_t i = FERRY_DTYPE_COUNT; i-- > 0;)
        if (self->by_dtype[i].tensors)
            write_total(&json, ferry_dtypes[i].name, &self->by_dtype[i]);
    json_end_object(&json);
    if (self->info.metadata) {
        json_begin_object(&json, "metadata");
        for (size_t i = 0; i < self->info.metadata_count; i++)
            json_text_pair(&json, self->info.metadata[i].key, self->info.metadata[i].value);
        json_end_object(&json);
    } else {
        json_null(&json, "metadata");
    }
    json_bool(&json, "checksums", is_all_checksummed(self));
    json_integer(&json, "absent_tensors", self->info.absent_tensors);
    json_begin_object(&json, "unsupported"); /* Only torch's formats hold any. */
    json_end_object(&json);
    json_end_object(&json);
}

static void print_total(const char *label, const total *sum)
{
    printf("%-11s  %9s  %17s  %10s\n", label, ferry_commas(sum->tensors).text,
           ferry_commas(sum->elements).text, text_of_size(sum->bytes).text);
}

/* Names come last on their lines, so that no name can push a column out of place. */
static void print_table(const contents *self)
{
    printf("%-11s  %-*s  %10s  name\n", "dtype", self->shape_width, "shape", "size");
    for (size_t i = 0; i < self->info.tensors; i++) {
        const ferry_tensor_info tensor = tensor_at(self, i);
        printf("%-11s  %-*s  %10s  ", tensor.dtype, self->shape_width, shape_of(&tensor).text,
               text_of_size(tensor.size).text);
        print_escaped(stdout, tensor.name);
        putchar('\n');
    }

    printf("\n%-11s  %9s  %17s  %10s\n", "dtype", "tensors", "elements", "size");
    for (size_t i = FERRY_DTYPE_COUNT; i-- > 0;)
        if (self->by_dtype[i].tensors)
            print_total(ferry_dtypes[i].name, &self->by_dtype[i]);
    print_total("total", &self->all);

    printf("\nFormat: safetensors, %s\n", count_of(self->info.files, "file").text);
    if (self->info.absent_tensors)
        printf("In the index, but in no shard: %s\n",
               count_of(self->info.absent_tensors, "tensor").text);
    if (!self->checksummed || is_all_checksummed(self))
        printf("Checksums: %s\n", self->checksummed ? "yes" : "no");
    else
        printf("Checksums: for %s\n", count_of(self->checksummed, "tensor").text);
    printf("Metadata:%s\n", self->info.metadata_count ? "" : " none");
    for (size_t i = 0; i < self->info.metadata_count; i++) {
        fputs("  ", stdout);
        print_escaped(stdout, self->info.metadata[i].key);
        fputs(": ", stdout);
        print_escaped(stdout, self->info.metadata[i].value);
        putchar('\n');
    }
}

/* In a folder, safetensors come before any other format. */
static bool needs_python(const char *path)
{
    char *model;
    const int rc = ferry_find_model(path, &model);
    bool needs = rc == 0 && file_needs_python(model);
    free(model);
    ferry_folder folder;
    if (rc == -ENOENT && ferry_folder_list(path, &folder) == 0) {
        for (size_t i = 0; i < folder.count; i++)
            needs |= is_named_for_torch(folder.names[i]);
        ferry_folder_destroy(&folder);
    }
    return needs;
}

int inspect_main(int argc, char **argv)
{
    bool as_json = false;
    const command_syntax syntax = {
        "inspect", "PATH",
        "List a checkpoint's tensors, their totals by dtype, its metadata, and whether it has\n"
        "checksums, without loading it. PATH is a file, a shard index, or a folder.\n"
        "Formats other than safetensors need the Python package.\n",
        (const flag_group[]){{"Output", json_flags, &as_json}, {0}}};
    command_line line;
    const int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    if (line.operand_count != 1)
        return complain(STATUS_USAGE, "inspect needs one PATH; see 'tensorferry inspect --help'");

    const char *path = line.operands[0];
    if (needs_python(path))
        return python_take_over(path,
                                as_json ? (const char *[]){"inspect", "--json", "--", NULL}
                                        : (const char *[]){"inspect", "--", NULL},
                                line.operands, 1);
    ferry_checkpoint *checkpoint;
    if (open_checkpoint(path, &checkpoint) < 0)
        return complain_of_last_error();
    contents found = {.path = path, .checkpoint = checkpoint};
    add_up(&found);
    (as_json ? print_json : print_table)(&found);
    ferry_checkpoint_free(checkpoint);
    return STATUS_OK;
}
