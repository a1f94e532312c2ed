#include "engine/block/job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/block/edge.h"
#include "engine/block/exact.h"
#include "engine/block/gpu_steps.h"
#include "engine/block/payload.h"
#include "engine/block/sizing.h"
#include "engine/core/fork_mark.h"
#include "os/page_cache.h"
#include "os/process.h"

enum { MAX_STALLS = 1000 };
#define HEAVY_BYTES (128 * FERRY_KIB)

bool ferry_job_is_heavy(const ferry_job *job)
{
    return (job->staging || job->is_cached || job->request->checksums) &&
           job->block.length >= HEAVY_BYTES;
}

static void choose_part(ferry_job *job, uint64_t begin)
{
    const uint64_t length =
        ferry_min(job->request->file->geometry.staged_size, job->whole.end - begin);
    job->block =
        (ferry_block){FERRY_STAGED, begin, length, begin, begin + length, job->whole.spans, 1};
}

/* Go through staging after all. A zero-copy block may be larger than that, so go by parts. */
static ferry_job_need restage(ferry_job *job)
{
    job->status = ferry_edge_release(job, 0);
    if (job->status < 0)
        return FERRY_NEEDS_NOTHING;
    job->whole = job->block;
    job->retries++;
    choose_part(job, job->whole.begin);
    return FERRY_NEEDS_RESTART;
}

static ferry_job_need end(ferry_job *job, int status)
{
    job->status = ferry_edge_release(job, status);
    if (!ferry_job_is_restaged(job))
        return FERRY_NEEDS_NOTHING;
    if (job->status == 0 && job->block.end < job->whole.end) {
        choose_part(job, job->block.end);
        return FERRY_NEEDS_RESTART;
    }
    job->block = job->whole;
    return FERRY_NEEDS_NOTHING;
}

static bool is_for_cufile(const ferry_job *job)
{
    return job->block.route == FERRY_ZERO_COPY && ferry_region_is_on_gpu(job->block.spans->region);
}

static bool insists_on_cufile(const ferry_job *job)
{
    return job->request->engine->options.gds == FERRY_ON;
}

/* FUSE splits an asynchronous write into parts that race. Only a plain pwrite keeps its order. */
static bool needs_plain_write(const ferry_job *job)
{
    const ferry_file *file = job->request->file;
    return job->io.is_write && file->is_in_order && file->replacement.mount == FERRY_MOUNT_OTHER;
}

static ferry_job_need run_io(const ferry_job *job)
{
    return needs_plain_write(job) ? FERRY_NEEDS_THREAD : FERRY_NEEDS_IO;
}

/* Point the io at the whole block. */
static void prepare_io(ferry_job *job, int fd, bool is_write)
{
    const ferry_block *block = &job->block;
    const bool is_exact =
        !job->staging || fd != job->request->file->fd || block->route == FERRY_EXACT;
    const uint64_t offset = is_exact ? block->begin : block->offset;
    const uint64_t length = is_exact ? block->end - block->begin : block->length;
    char *buffer = job->staging ? job->staging + (offset - block->offset)
                                : ferry_span_address(block->spans, offset);
    job->io = (ferry_io){.fd = fd,
                         .is_write = is_write,
                         .buffer = buffer,
                         .length = (uint32_t)length,
                         .offset = offset};
    job->needed_end = is_write ? offset + length : block->end;
    job->stalls = 0;
}

static int fail_io(const ferry_job *job, int code)
{
    const ferry_io *io = &job->io;
    /* The kernel cuts a write off at the limit, then finds what is left misaligned. */
    if (code == -EINVAL && io->is_write && io->offset + io->length > ferry_file_size_limit())
        code = -EFBIG;
    int rc = ferry_errno_error_at(code, job->request->file->path, io->offset,
                                  "cannot %s %" PRIu32 " bytes at offset %" PRIu64 "%s",
                                  io->is_write ? "write" : "read", io->length, io->offset,
                                  ferry_replacement_advice(&job->request->file->replacement, code));
    /* These have meanings of their own for a request. */
    if (rc == -ETIMEDOUT || rc == -ENODATA || rc == -ECANCELED)
        rc = FERRY_RECORD(FERRY_ERROR_SYSTEM, -EIO, job->request->file->path, io->offset, false,
                          "%s", ferry_last_error()->reason);
    return rc;
}

/* Where direct I/O was only a guess, its first refusal sends the file through the cache. */
static bool give_up_direct(ferry_job *job)
{
    ferry_file *file = job->request->file;
    if (job->is_cached || file->direct_rules.confirmed || is_for_cufile(job) ||
        file->engine->options.direct == FERRY_ON || !ferry_direct_disable(file->fd))
        return false;
    file->is_direct = false;
    job->is_cached = true;
    return true;
}

/* The one place that reads a result. Returns 0 if complete, 1 to run the io again, or an error. */
static int check_result(ferry_job *job)
{
    ferry_file *file = job->request->file;
    ferry_io *io = &job->io;
    if (io->result < 0 && io->result != -EINTR && io->result != -EAGAIN &&
        !(io->result == -EINVAL && (ferry_exact_reroute(job) || give_up_direct(job))))
        return fail_io(job, io->result);
    if (io->result >= 0 && io->offset + (uint64_t)io->result >= job->needed_end)
        return 0;

    /* Direct I/O can only go on from an aligned place. */
    const ferry_direct_rules *rules = &file->direct_rules;
    const uint64_t grain = job->is_cached || job->block.route == FERRY_EXACT
                               ? 1
                               : ferry_max(rules->offset_alignment, rules->memory_alignment);
    const uint32_t moved = io->result > 0 ? (uint32_t)ferry_align_down(io->result, grain) : 0;
    if (!moved && io->result >= 0 && !io->is_write) {
        int rc = ferry_sizing_require(job->request, job->needed_end);
        if (rc < 0)
            return rc;
    }
    job->stalls = moved ? 0 : job->stalls + 1;
    if (job->stalls > MAX_STALLS)
        return fail_io(job, io->result < 0 ? io->result : -EIO);
    io->buffer += moved;
    io->offset += moved;
    io->length -= moved;
    job->retries++;
    return 1;
}

/* For the ios that block: validation's plain pread, and cuFile's. */
static int run_now(ferry_job *job, bool is_write)
{
    prepare_io(job, job->request->file->fd, is_write);
    int rc = 1;
    while (rc > 0) {
        if (job->staging)
            ferry_io_run(&job->io);
        else if ((rc = ferry_gpu_run_direct(job)) < 0)
            break;
        rc = check_result(job);
    }
    return rc;
}

static ferry_job_need validate(ferry_job *job)
{
    int rc = run_now(job, false);
    return end(job, rc < 0 ? rc : ferry_payload_compare(job));
}

/* Go on once the block's GPU copies, if it has any, have landed. Nothing may cut that short. */
static ferry_job_need follow_copies(ferry_job *job, int status)
{
    ferry_copier *copier = &job->resources->copier;
    int rc = status < 0 ? status : ferry_copier_mark(copier, &job->copies);
    if (rc == 0)
        rc = ferry_fences_poll(&job->copies);
    if (rc == 0)
        return FERRY_NEEDS_TIME;
    if (rc < 0) {
        if (job->request->uses_gpu)
            rc = ferry_copier_settle(copier, ferry_gpu_locate_error(job, rc));
        ferry_fences_drop(&job->copies);
        return end(job, rc);
    }
    if (!ferry_request_writes(job->request))
        return end(job, 0);
    if ((rc = ferry_payload_finish_loading(job)) < 0 || job->request->file->is_superseded)
        return end(job, rc);
    prepare_io(job, job->request->file->fd, true);
    (void)ferry_exact_reroute(job);
    return run_io(job);
}

static ferry_job_need write_block(ferry_job *job)
{
    return follow_copies(job, ferry_payload_load(job));
}

static ferry_job_need prepare(ferry_job *job)
{
    int rc = ferry_fences_poll(&job->request->fences);
    if (rc < 0)
        return end(job, ferry_gpu_locate_error(job, rc));
    if (rc > 0 && job->request->may_use_gds && !job->has_called_cufile)
        return FERRY_NEEDS_THREAD;
    if (rc > 0)
        rc = ferry_sizing_run(job);
    return rc == 0 ? FERRY_NEEDS_TIME : end(job, rc < 0 ? rc : 0);
}

static ferry_job_need start_edge(ferry_job *job)
{
    int rc = ferry_edge_claim(job);
    if (rc <= 0)
        return rc < 0 ? end(job, rc) : FERRY_NEEDS_TIME;
    prepare_io(job, job->request->file->fd, false);
    job->needed_end = ferry_edge_old_end(job);
    return FERRY_NEEDS_IO;
}

static ferry_job_need start_write(ferry_job *job)
{
    int rc = ferry_edge_claim_cached(job);
    if (rc <= 0)
        return rc < 0 ? end(job, rc) : FERRY_NEEDS_TIME;
    return write_block(job);
}

static bool belongs_in_cache(const ferry_job *job)
{
    const ferry_request *request = job->request;
    ferry_file *file = request->file;
    if (file->caches_small_reads && request->bytes <= FERRY_SMALL_READ)
        return true;
    const bool is_known_miss =
        request->missed_cache && job->block.end - job->block.begin == request->bytes;
    return !is_known_miss &&
           ferry_page_cache_holds(&file->cache, file->fd, job->block.begin, job->block.end);
}

/* This blocks, so it is only for local drives and for files that were opened to be shared. */
static void fill_cache(const ferry_job *job)
{
    ferry_file *file = job->request->file;
    const ferry_block *block = &job->block;
    if (!file->is_direct && file->caches_small_reads && file->cache.is_local &&
        job->request->bytes > FERRY_SMALL_READ && block->length >= HEAVY_BYTES &&
        !ferry_page_cache_holds(&file->cache, file->fd, block->begin, block->end))
        ferry_page_cache_fill(file->fd, block->begin, block->end);
}

/* The descriptor to move a block through. */
static int choose_fd(ferry_job *job)
{
    ferry_file *file = job->request->file;
    job->is_cached = !file->is_direct;
    if (job->is_cached || job->phase != FERRY_MOVING || job->request->intent != FERRY_READING ||
        !file->prefers_cache || !belongs_in_cache(job))
        return file->fd;
    int fd = ferry_file_cached_fd(file);
    job->is_cached = fd >= 0;
    return fd >= 0 ? fd : file->fd;
}

/* A superseded file that is written in order goes on taking checksums, which it has promised. */
static bool is_moot(const ferry_job *job)
{
    const ferry_file *file = job->request->file;
    return file->is_superseded && ferry_request_writes(job->request) &&
           (!file->is_in_order || job->phase == FERRY_VALIDATING);
}

ferry_job_need ferry_job_start(ferry_job *job)
{
    const ferry_request *request = job->request;
    const ferry_block *block = &job->block;
    if (request->uses_gpu)
        ferry_cuda_ignore_captures();
    if (job->copies)
        return follow_copies(job, 0);
    if (request->status || is_moot(job))
        return end(job, request->status);
    if (job->phase == FERRY_SIZING)
        return prepare(job);
    if (is_for_cufile(job))
        return request->file->is_direct || insists_on_cufile(job) ? FERRY_NEEDS_THREAD
                                                                  : restage(job);

    const int fd = choose_fd(job);
    /* The page cache copies to any address, so one plain span needs no staging. */
    const bool goes_straight =
        block->route == FERRY_ZERO_COPY || (fd != request->file->fd && block->span_count == 1 &&
                                            block->spans->region->kind == FERRY_MEMORY_HOST);
    if (!goes_straight && !job->staging) {
        job->staging = ferry_staging_take(&job->resources->staging, block->length);
        /* Only a worker's newest job can wait in line for staging. */
        if (!job->staging)
            return ferry_job_is_restaged(job) ? FERRY_NEEDS_TIME : FERRY_NEEDS_STAGING;
        job->staging_size = block->length;
    }

    if (job->phase == FERRY_VALIDATING)
        return validate(job);
    if (block->route == FERRY_EDGE)
        return start_edge(job);
    if (ferry_request_writes(request))
        return start_write(job);
    fill_cache(job);
    job->fork_mark = ferry_fork_mark();
    prepare_io(job, fd, false);
    return FERRY_NEEDS_IO;
}

static void call_cufile(ferry_job *job)
{
    ferry_cuda_ignore_captures();
    int rc = job->request->status;
    if (rc == 0 && job->phase != FERRY_SIZING)
        rc = run_now(job, ferry_request_writes(job->request));
    else if (rc == 0 && (rc = ferry_gpu_choose_paths(job->request)) < 0)
        rc = ferry_gpu_locate_error(job, rc);
    job->status = rc;
    job->cufile_error = rc < 0 ? ferry_error_save() : NULL;
}

void ferry_job_block(ferry_job *job)
{
    if (needs_plain_write(job))
        ferry_io_run(&job->io);
    else
        call_cufile(job);
}

static ferry_job_need resume_from_cufile(ferry_job *job)
{
    const int rc = job->status < 0 ? ferry_error_restore(job->cufile_error, job->status) : 0;
    free(job->cufile_error);
    job->has_called_cufile = true;
    if (job->phase == FERRY_SIZING)
        return rc < 0 ? end(job, rc) : prepare(job);
    /* The file system may want a larger alignment than it let on. Staging copes with that. */
    return rc == -EINVAL && !insists_on_cufile(job) ? restage(job) : end(job, rc);
}

ferry_job_need ferry_job_resume(ferry_job *job)
{
    ferry_file *file = job->request->file;
    if (job->phase == FERRY_SIZING || is_for_cufile(job))
        return resume_from_cufile(job);
    /* The kernel can't pin every kind of memory that the processor can copy. */
    if (job->io.result == -EFAULT && job->block.route == FERRY_ZERO_COPY) {
        ferry_payload_unload(job);
        return restage(job);
    }
    int rc = check_result(job);
    if (rc < 0 || (rc == 0 && job->io.is_write))
        return end(job, rc);
    if (job->request->status)
        return end(job, job->request->status);
    if (rc > 0)
        return run_io(job);
    if (job->block.route == FERRY_EDGE)
        return write_block(job);

    if (!job->staging && !job->is_cached && ferry_fork_may_have_moved_pages(job->fork_mark)) {
        /* A copy by the processor is safe from the next fork too. */
        int fd = ferry_file_cached_fd(file);
        job->is_cached = fd >= 0;
        job->fork_mark = ferry_fork_mark();
        job->retries++;
        prepare_io(job, fd >= 0 ? fd : file->fd, false);
        return FERRY_NEEDS_IO;
    }
    return follow_copies(job, ferry_payload_deliver(job));
}
