#include "checkpoints/formats.h"

#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "checkpoint/folder.h"
#include "checkpoint/source.h"

bool is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_named_for_torch(const char *name)
{
    static const char *const suffixes[] = {".pt",      ".pth", ".ckpt",           ".pt.tar",
                                           ".pth.tar", ".bin", ".bin.index.json", ".metadata",
                                           ".distcp"};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++)
        if (ferry_ends_with(name, suffixes[i]))
            return true;
    return false;
}

bool file_needs_python(const char *path)
{
    ferry_source source, shard = {0};
    ferry_shard_index index = {0};
    const ferry_source *telling = &source;
    if (ferry_source_open(NULL, path, &source) == 0 && ferry_source_is_index(&source) &&
        ferry_source_read_index(&source, &index) == 0 && index.shard_count &&
        ferry_source_open(NULL, index.shards[0].path, &shard) == 0)
        telling = &shard;
    const bool needs = telling->kind == FERRY_KIND_ZIP || telling->kind == FERRY_KIND_PICKLE;
    ferry_source_destroy(&shard);
    ferry_shard_index_destroy(&index);
    ferry_source_destroy(&source);
    return needs;
}

int open_checkpoint(const char *path, ferry_checkpoint **checkpoint)
{
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    return ferry_checkpoint_open(NULL, path, 0, checkpoint);
}
