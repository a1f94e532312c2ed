/* tensorferry verify. If any path holds a checkpoint from torch, Python checks them all. */
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"
#include "checkpoint/format.h"
#include "checkpoints/formats.h"
#include "checkpoints/output.h"
#include "checkpoints/python.h"
#include "common/commands.h"
#include "common/complain.h"
#include "common/flags.h"

#define INDEX_SUFFIX FERRY_SAFETENSORS_SUFFIX FERRY_INDEX_SUFFIX

typedef struct report {
    uint64_t files, items, bytes, checksummed;
} report;

/* A result other than 0 ends the walk. */
typedef int folder_visitor(const char *path, const ferry_folder *folder, void *context);

/* Visit a folder and then those below it, but not through links. */
static int walk(const char *path, folder_visitor *visit, void *context)
{
    ferry_folder folder;
    int rc = ferry_folder_list(path, &folder);
    if (rc == 0)
        rc = visit(path, &folder, context);
    for (size_t i = 0; rc == 0 && i < folder.count; i++) {
        char *inner = ferry_join_path(path, folder.names[i]);
        struct stat status;
        if (!inner)
            rc = ferry_no_memory();
        else if (lstat(inner, &status) < 0)
            rc = errno == ENOENT ? 0 : ferry_errno_error(-errno, inner, "cannot open");
        else if (S_ISDIR(status.st_mode))
            rc = walk(inner, visit, context);
        free(inner);
    }
    ferry_folder_destroy(&folder);
    return rc;
}

/* Gives 1 if it finds one. A distributed checkpoint's only file may be hidden. */
static int look_for_torch(const char *path, const ferry_folder *folder, void *context)
{
    (void)context;
    int found = 0;
    for (size_t i = 0; !found && i <= folder->count; i++) {
        const char *name = i < folder->count ? folder->names[i] : ".metadata";
        char *file = ferry_join_path(path, name);
        struct stat status;
        if (file && lstat(file, &status) == 0 && !S_ISDIR(status.st_mode))
            found = is_named_for_torch(name) || ((ferry_ends_with(name, FERRY_SAFETENSORS_SUFFIX) ||
                                                  ferry_ends_with(name, INDEX_SUFFIX)) &&
                                                 file_needs_python(file));
        free(file);
    }
    return found;
}

static bool needs_python(const char *path)
{
    return is_folder(path) ? walk(path, look_for_torch, NULL) > 0 : file_needs_python(path);
}

/* is_done has a flag for each name of the folder that holds it, which is set for its shards. */
static int verify_model(const char *path, const ferry_folder *folder, bool *is_done, report *total)
{
    ferry_checkpoint *checkpoint;
    int rc = open_checkpoint(path, &checkpoint);
    if (rc == 0)
        rc = ferry_checkpoint_verify(checkpoint);
    for (size_t i = 0; rc == 0 && i < checkpoint->source_count; i++) {
        const ferry_source *source = &checkpoint->sources[i];
        total->files++;
        total->bytes += source->size;
        total->items += source->header.tensor_count;
        total->checksummed += source->header.has_checksums ? source->header.tensor_count : 0;
        for (size_t j = 0; checkpoint->index.shard_count && j < folder->count; j++)
            is_done[j] |= strcmp(folder->names[j], checkpoint->index.shards[i].name.data) == 0;
    }
    ferry_checkpoint_free(checkpoint);
    return rc;
}

static int verify_files(const char *path, const ferry_folder *folder, void *total)
{
    static const char *const suffixes[] = {INDEX_SUFFIX, FERRY_SAFETENSORS_SUFFIX};
    bool *is_done = calloc(folder->count + 1, sizeof *is_done);
    int rc = is_done ? 0 : ferry_no_memory();
    for (size_t pass = 0; pass < sizeof suffixes / sizeof *suffixes; pass++) {
        for (size_t i = 0; rc == 0 && i < folder->count; i++) {
            if (is_done[i] || !ferry_ends_with(folder->names[i], suffixes[pass]))
                continue;
            char *file = ferry_join_path(path, folder->names[i]);
            if (!file)
                rc = ferry_no_memory();
            else if (!is_folder(file))
                rc = verify_model(file, folder, is_done, total);
            free(file);
        }
    }
    free(is_done);
    return rc < 0 ? rc : ferry_refuse_missing_shards(path, folder->names, folder->count);
}

static void print_report(const char *path, const report *total)
{
    print_escaped(stdout, ferry_text_of(path));
    if (!total->checksummed)
        fputs(": OK: no checksums, so only the structure was checked", stdout);
    else if (total->checksummed == total->items)
        fputs(": OK: all checksums match", stdout);
    else
        printf(": OK: %s checksums match, and the other items have none",
               ferry_commas(total->checksummed).text);
    printf(" (safetensors: %s, %s, %s)\n", count_of(total->files, "file").text,
           count_of(total->items, "item").text, count_of(total->bytes, "byte").text);
}

static int verify_path(const char *path)
{
    report total = {0};
    int rc = is_folder(path) ? walk(path, verify_files, &total)
                             : verify_model(path, &(ferry_folder){0}, NULL, &total);
    if (rc == 0 && !total.files)
        rc = ferry_system_error(-ENOENT, path, "No checkpoint that can be verified in folder");
    if (rc < 0)
        return complain_of_last_error();
    print_report(path, &total);
    if (fflush(stdout) != 0)
        return complain(STATUS_FAILED, "cannot write to standard output: %s", strerror(errno));
    return STATUS_OK;
}

int verify_main(int argc, char **argv)
{
    const command_syntax syntax = {
        "verify", "PATH...",
        "Check the structure and the checksums of checkpoints, without loading them.\n"
        "A PATH is a safetensors file, a file from torch.save, a shard index, or a folder.\n"
        "Formats other than safetensors need the Python package.\n\n"
        "Exit status: 0 if all are sound, 1 if any is damaged or unreadable, 2 for misuse.\n",
        (const flag_group[]){{0}}};
    command_line line;
    int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    if (!line.operand_count)
        return complain(STATUS_USAGE, "verify needs a PATH; see 'tensorferry verify --help'");

    for (size_t i = 0; i < line.operand_count; i++)
        if (needs_python(line.operands[i]))
            return python_take_over(line.operands[i], (const char *[]){"verify", "--", NULL},
                                    line.operands, line.operand_count);
    for (size_t i = 0; i < line.operand_count; i++)
        if (verify_path(line.operands[i]) != STATUS_OK)
            status = STATUS_FAILED;
    return status;
}
