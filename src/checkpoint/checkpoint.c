#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/sized.h"
#include "checkpoint/folder.h"
#include "checkpoint/quote.h"
#include "engine/api/engine.h"
#include "engine/api/file.h"
#include "os/descriptor.h"

int ferry_checkpoint_refuse_listing(const ferry_checkpoint *checkpoint,
                                    const ferry_listing *listing)
{
    return ferry_format_error(checkpoint->path, "tensor %s is not in %s",
                              ferry_quote(listing->name).text,
                              ferry_shard_of(&checkpoint->index, listing)->path);
}

/* The index decides between copies. What it leaves out is taken too, as transformers takes it. */
static int add_tensors(ferry_checkpoint *self, const ferry_source *source, const char *shard)
{
    for (size_t i = 0; i < source->header.tensor_count; i++) {
        const ferry_header_tensor *tensor = &source->header.tensors[i];
        const ferry_listing *listing = ferry_name_map_find(&self->index.listings, tensor->name);
        if (listing && listing->shard != shard)
            continue;
        ferry_member *member = ferry_name_map_put(&self->members, tensor->name);
        if (!member)
            return ferry_no_memory();
        if (member->source)
            return ferry_format_error(
                self->path, "tensor %s is not listed, and is in both %s and %s",
                ferry_quote(tensor->name).text, member->source->path, source->path);
        *member = (ferry_member){tensor->name, source, tensor};
    }
    return 0;
}

static int add_metadata(ferry_checkpoint *self, const ferry_header *header)
{
    self->has_metadata |= header->has_metadata;
    for (size_t i = 0; i < header->metadata_count; i++) {
        ferry_metadata *pair = ferry_name_map_put(&self->metadata, header->metadata[i].key);
        if (!pair)
            return ferry_no_memory();
        if (!pair->value.data)
            pair->value = header->metadata[i].value;
    }
    return 0;
}

static int add_source(ferry_checkpoint *self, ferry_source *source, const char *shard, bool checks)
{
    int rc = ferry_source_read_header(source, checks);
    if (rc == 0)
        rc = add_tensors(self, source, shard);
    return rc < 0 ? rc : add_metadata(self, &source->header);
}

/* A listed tensor may be in no shard, as a tied weight is. It may not be only in a wrong one. */
static int find_absent(ferry_checkpoint *self)
{
    const ferry_listing *listings = self->index.listings.items;
    for (size_t i = 0; i < self->index.listings.count; i++)
        if (!ferry_name_map_find(&self->members, listings[i].name) && !self->absent_count++)
            self->first_absent = &listings[i];

    for (size_t i = 0; self->absent_count && i < self->source_count; i++) {
        const ferry_header *header = &self->sources[i].header;
        for (size_t j = 0; j < header->tensor_count; j++)
            if (!ferry_name_map_find(&self->members, header->tensors[j].name))
                return ferry_checkpoint_refuse_listing(
                    self, ferry_name_map_find(&self->index.listings, header->tensors[j].name));
    }
    return 0;
}

/* A save changes the index before any shard, so under an unchanged one they are of one model. */
static int refuse_if_replaced(const char *index, const struct stat *before)
{
    struct stat now;
    const int rc = FERRY_SYSCALL(stat(index, &now));
    if (rc < 0 && rc != -ENOENT)
        return ferry_errno_error(rc, index, "cannot open");
    if (rc == 0 && now.st_size == before->st_size && now.st_mtim.tv_sec == before->st_mtim.tv_sec &&
        now.st_mtim.tv_nsec == before->st_mtim.tv_nsec)
        return 0;
    return ferry_system_error(-ESTALE, index, "the model was replaced while it was being opened");
}

static int open_shards(ferry_checkpoint *self, bool checks)
{
    struct stat status;
    int rc = FERRY_SYSCALL(fstat(ferry_file_get_facts(self->listing.file).fd, &status));
    rc = rc < 0 ? ferry_errno_error(rc, self->path, "cannot open")
                : ferry_source_read_index(&self->listing, &self->index);
    ferry_source_close(&self->listing);
    if (rc < 0)
        return rc;
    if (!self->index.shard_count)
        return ferry_format_error(self->path, "the shard index lists no tensors");
    if (!(self->sources = calloc(self->index.shard_count, sizeof *self->sources)))
        return ferry_no_memory();
    while (rc == 0 && self->source_count < self->index.shard_count) {
        const ferry_shard *shard = &self->index.shards[self->source_count];
        ferry_source *source = &self->sources[self->source_count++];
        rc = ferry_source_open(self->engine, shard->path, source);
        if (rc == 0)
            rc = add_source(self, source, shard->name.data, checks);
    }
    if (rc == 0)
        rc = refuse_if_replaced(self->path, &status);
    return rc < 0 ? rc : find_absent(self);
}

static int open_files(ferry_checkpoint *self, const char *path, bool checks)
{
    int rc = ferry_engine_resolve(&self->engine);
    if (rc == 0)
        rc = ferry_find_model(path, &self->path);
    if (rc == 0)
        rc = ferry_source_open(self->engine, self->path, &self->listing);
    if (rc < 0)
        return rc;
    if (ferry_source_is_index(&self->listing))
        return open_shards(self, checks);
    if (!(self->sources = malloc(sizeof *self->sources)))
        return ferry_no_memory();
    self->sources[self->source_count++] = self->listing;
    self->listing = (ferry_source){0};
    return add_source(self, self->sources, NULL, checks);
}

int ferry_checkpoint_open(ferry_engine *engine, const char *path, unsigned flags,
                          ferry_checkpoint **checkpoint)
{
    if (checkpoint)
        *checkpoint = NULL;
    if (!path || !checkpoint)
        return ferry_argument_error(-EINVAL, path, "%s is NULL", path ? "checkpoint" : "path");
    if (flags & ~(unsigned)FERRY_CHECKPOINT_UNCHECKED)
        return ferry_argument_error(-EINVAL, path, "checkpoint flags 0x%x make no sense", flags);
    ferry_checkpoint *self = calloc(1, sizeof *self);
    if (!self)
        return ferry_no_memory();
    self->references = 1;
    self->engine = engine;
    self->members = FERRY_NAME_MAP_OF(ferry_member);
    self->metadata = FERRY_NAME_MAP_OF(ferry_metadata);

    const int rc = open_files(self, path, !(flags & FERRY_CHECKPOINT_UNCHECKED));
    if (rc < 0)
        ferry_checkpoint_free(self);
    else
        *checkpoint = self;
    return rc;
}

int ferry_checkpoint_get_info(const ferry_checkpoint *checkpoint, ferry_checkpoint_info *info)
{
    static const ferry_metadata no_pairs[1];
    if (!checkpoint)
        return ferry_argument_error(-EINVAL, NULL, "checkpoint is NULL");
    const ferry_metadata *pairs =
        checkpoint->metadata.count ? checkpoint->metadata.items : no_pairs;
    const ferry_checkpoint_info found = {.struct_size = sizeof found,
                                         .files = checkpoint->source_count,
                                         .tensors = checkpoint->members.count,
                                         .absent_tensors = checkpoint->absent_count,
                                         .metadata = checkpoint->has_metadata ? pairs : NULL,
                                         .metadata_count = checkpoint->metadata.count};
    return ferry_sized_export(info, &found, sizeof found, "ferry_checkpoint_info");
}

int ferry_checkpoint_get_tensor(const ferry_checkpoint *checkpoint, size_t tensor,
                                ferry_tensor_info *info)
{
    if (!checkpoint)
        return ferry_argument_error(-EINVAL, NULL, "checkpoint is NULL");
    if (tensor >= checkpoint->members.count)
        return ferry_argument_error(-EINVAL, checkpoint->path,
                                    "there is no tensor number %zu among %zu", tensor,
                                    checkpoint->members.count);
    const ferry_member *member = (const ferry_member *)checkpoint->members.items + tensor;
    const ferry_header *header = &member->source->header;
    const ferry_tensor_info found = {.struct_size = sizeof found,
                                     .name = member->name,
                                     .dtype = member->tensor->dtype->name,
                                     .dimensions = member->tensor->dimensions,
                                     .shape = header->shapes + member->tensor->shape_at,
                                     .size = member->tensor->size,
                                     .path = member->source->path,
                                     .offset = member->tensor->offset,
                                     .checksum = member->tensor->checksum,
                                     .has_checksum = header->has_checksums};
    return ferry_sized_export(info, &found, sizeof found, "ferry_tensor_info");
}

int ferry_checkpoint_find(const ferry_checkpoint *checkpoint, const char *name, size_t *tensor)
{
    if (!checkpoint || !name || !tensor)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL",
                                    !checkpoint ? "checkpoint"
                                    : !name     ? "name"
                                                : "tensor");
    const ferry_member *member = ferry_name_map_find(&checkpoint->members, ferry_text_of(name));
    if (!member)
        return ferry_argument_error(-ENOENT, checkpoint->path, "it has no tensor %s",
                                    ferry_quote(ferry_text_of(name)).text);
    *tensor = (size_t)(member - (const ferry_member *)checkpoint->members.items);
    return 0;
}

void ferry_damage_compare(ferry_damage *damage, const ferry_source *source,
                          const ferry_header_tensor *tensor, uint32_t found)
{
    if (source->header.has_checksums && found != tensor->checksum && !damage->count++) {
        damage->path = source->path;
        damage->first = tensor;
    }
}

int ferry_damage_report(const ferry_damage *damage)
{
    if (!damage->count)
        return 0;
    char others[64] = "";
    if (damage->count > 1)
        (void)snprintf(others, sizeof others, " (and so are %s more)",
                       ferry_commas(damage->count - 1).text);
    return ferry_checksum_error(damage->path, damage->first->offset,
                                "tensor %s is damaged%s: it does not match its checksum",
                                ferry_quote(damage->first->name).text, others);
}

void ferry_checkpoint_release(ferry_checkpoint *checkpoint)
{
    if (--checkpoint->references)
        return;
    ferry_name_map_destroy(&checkpoint->metadata);
    ferry_name_map_destroy(&checkpoint->members);
    for (size_t i = 0; i < checkpoint->source_count; i++)
        ferry_source_destroy(&checkpoint->sources[i]);
    free(checkpoint->sources);
    ferry_shard_index_destroy(&checkpoint->index);
    ferry_source_destroy(&checkpoint->listing);
    free(checkpoint->path);
    free(checkpoint);
}

void ferry_checkpoint_free(ferry_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->source_count; i++)
        ferry_source_close(&checkpoint->sources[i]);
    ferry_checkpoint_release(checkpoint);
}
