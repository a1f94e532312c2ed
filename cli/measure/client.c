#include "measure/client.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "common/scratch.h"
#include "measure/children.h"

enum { READ_BACK_BYTES = 1 << 20 };

struct client {
    sample_table *table;
    size_t index;
    const char *directory;
    size_t size;
    pthread_t thread;
    ferry_engine *engine;
    scratch_file scratch;
    unsigned char *data;
    unsigned char *on_gpu; /* If not NULL, this is moved, and data only fills and checks it. */
    pattern bytes;
    uint64_t refills;
    client_routine *routine;
    void *context;
};

static uint64_t now_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

/* The library's message would name /proc/self/fd, which says nothing about the drive. */
static void require(const client *self, int rc)
{
    if (rc < 0)
        child_fail("in '%s': %s", self->directory, ferry_last_error()->reason);
}

static ferry_stats engine_stats(const client *self)
{
    ferry_stats stats = {.struct_size = sizeof stats};
    require(self, ferry_engine_get_stats(self->engine, &stats));
    return stats;
}

static int transfer(const client *self, ferry_file *file, operation which)
{
    ferry_request *request = NULL;
    const ferry_layout cuda = {.struct_size = sizeof cuda, .device_type = FERRY_DEVICE_CUDA};
    const ferry_segment all = self->on_gpu ? (ferry_segment){self->on_gpu, self->size, 0, &cuda}
                                           : (ferry_segment){self->data, self->size, 0, NULL};
    int rc = which == OPERATION_READ ? ferry_read_many(file, &all, 1, NULL, &request)
                                     : ferry_write_many(file, &all, 1, NULL, &request);
    if (rc == 0)
        rc = ferry_request_wait(request, FERRY_FOREVER);
    ferry_request_free(request);
    return rc == 0 && which == OPERATION_WRITE ? ferry_file_sync(file) : rc;
}

static void time_transfer(const client *self, unsigned loop, operation which)
{
    sample_table *table = self->table;
    unsigned flags = which == OPERATION_READ ? FERRY_OPEN_READ : FERRY_OPEN_WRITE;
    ferry_file *file = NULL;
    require(self, ferry_file_open(self->engine, self->scratch.path, flags, &file));
    sample taken = {.cold = scratch_evict(&self->scratch, self->size)};
    ferry_stats before = engine_stats(self);

    pthread_barrier_wait(&table->barrier);
    taken.start_ns = now_ns(CLOCK_MONOTONIC);
    taken.cpu_start_ns = now_ns(CLOCK_PROCESS_CPUTIME_ID);
    require(self, transfer(self, file, which));
    taken.cpu_end_ns = now_ns(CLOCK_PROCESS_CPUTIME_ID);
    taken.end_ns = now_ns(CLOCK_MONOTONIC);
    /* Untimed work must not take the drive or a core from a client that is still being timed. */
    pthread_barrier_wait(&table->barrier);

    require(self, ferry_file_close(file));
    ferry_file_free(file);
    ferry_stats after = engine_stats(self);
    taken.zero_copy_bytes = after.zero_copy_bytes - before.zero_copy_bytes;
    taken.staged_bytes = after.staged_bytes - before.staged_bytes;
    taken.cached_bytes = after.cached_bytes - before.cached_bytes;
    taken.gds_bytes = after.gds_bytes - before.gds_bytes;
    samples_of(table, loop, which)[self->index] = taken;
    if (self->index == 0)
        atomic_fetch_add(&table->transfers_done, 1);
}

static void require_match(const client *self, operation which, pattern expected, uint64_t offset,
                          const unsigned char *data, size_t size)
{
    size_t matched = pattern_match(expected, offset, data, size);
    if (matched < size)
        child_fail("validation failed in '%s': byte %" PRIu64 " is wrong after a %s",
                   self->directory, offset + matched, operation_name(which));
}

static void validate_file(const client *self, pattern expected)
{
    unsigned char *chunk = malloc(READ_BACK_BYTES);
    if (!chunk)
        child_fail("cannot validate: %s", strerror(ENOMEM));
    scratch_evict(&self->scratch, self->size);

    for (size_t offset = 0; offset < self->size; offset += READ_BACK_BYTES) {
        const size_t wanted = ferry_min(self->size - offset, READ_BACK_BYTES);
        const char *why = NULL;
        const size_t filled = scratch_read(&self->scratch, chunk, wanted, offset, &why);
        if (filled < wanted)
            child_fail("validation failed in '%s': cannot read byte %zu back: %s", self->directory,
                       offset + filled, why);
        require_match(self, OPERATION_WRITE, expected, offset, chunk, wanted);
    }
    free(chunk);
}

/* Makes every byte wrong, so that a read which skips any can't pass for a good one. */
static void invert(unsigned char *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        data[i] = (unsigned char)~data[i];
}

static void require_gpu(int rc)
{
    if (rc < 0)
        child_fail("%s", ferry_last_error()->message);
}

static void upload(const client *self)
{
    if (self->on_gpu)
        require_gpu(ferry_gpu_copy(self->on_gpu, self->data, self->size));
}

void client_refill(client *self)
{
    self->bytes =
        pattern_derive(pattern_derive(self->table->run_pattern, self->index), self->refills++);
    pattern_fill(self->bytes, self->data, self->size);
    upload(self);
}

void client_write(client *self, unsigned loop)
{
    const workload *work = self->table->work;
    if (work->new_files && (ftruncate(self->scratch.fd, 0) < 0 || fsync(self->scratch.fd) < 0))
        child_fail("cannot empty a file in '%s': %s", self->directory, strerror(errno));
    time_transfer(self, loop, OPERATION_WRITE);
    if (work->validate)
        validate_file(self, self->bytes);
}

void client_read(client *self, unsigned loop)
{
    const bool validates = self->table->work->validate;
    if (validates) {
        invert(self->data, self->size);
        upload(self);
    }
    time_transfer(self, loop, OPERATION_READ);
    if (validates) {
        if (self->on_gpu)
            require_gpu(ferry_gpu_copy(self->data, self->on_gpu, self->size));
        require_match(self, OPERATION_READ, self->bytes, 0, self->data, self->size);
    }
}

bool client_restart_engine(client *self, const ferry_engine_options *options)
{
    const workload *work = self->table->work;
    ferry_engine_options all = *options;
    if (work->gpu)
        all.gds = work->gds ? FERRY_ON : FERRY_OFF;
    ferry_engine_free(self->engine);
    return ferry_engine_create(&all, &self->engine) == 0;
}

/* Only the workers touch CUDA, because it does not survive a fork. */
static void *allocate_on_gpu(const client *self, size_t size)
{
    const workload *work = self->table->work;
    int count = 0;
    require_gpu(ferry_gpu_count(&count));
    unsigned gpu = work->gpu_of_directory
                       ? work->gpu_of_directory[self->index % work->directory_count]
                       : (unsigned)(self->index / work->directory_count);
    if (work->gpu_of_directory && gpu >= (unsigned)count)
        child_fail("'%s' goes with GPU %u, and CUDA has %d", self->directory, gpu, count);
    if (!work->gpu_of_directory && work->processes > (unsigned)count)
        child_fail("%u processes need a GPU each, and CUDA has %d", work->processes, count);
    void *memory = NULL;
    require_gpu(ferry_gpu_alloc((int)gpu, size, &memory));
    if (work->gds && size)
        require_gpu(ferry_gpu_register(memory, size));
    return memory;
}

static void *run_client(void *argument)
{
    client *self = argument;
    const workload *work = self->table->work;
    size_t misalignment = work->unaligned ? 1 : 0;

    void *buffer = NULL;
    if (ferry_buffer_alloc(self->size + misalignment, &buffer) < 0)
        child_fail("not enough memory: cannot allocate %zu bytes", self->size + misalignment);
    self->data = (unsigned char *)buffer + misalignment;
    unsigned char *gpu_buffer = NULL;
    if (work->gpu) {
        gpu_buffer = allocate_on_gpu(self, self->size + misalignment);
        self->on_gpu = gpu_buffer + misalignment;
    }
    if (!client_restart_engine(self, &work->engine))
        child_fail("cannot start an engine: %s", ferry_last_error()->message);

    self->routine(self, self->index, self->context);

    ferry_engine_free(self->engine);
    if (work->gds && self->size + misalignment)
        require_gpu(ferry_gpu_release(gpu_buffer));
    ferry_gpu_free(gpu_buffer);
    ferry_buffer_free(buffer, self->size + misalignment);
    return NULL;
}

void clients_run(sample_table *table, unsigned process, client_routine *routine, void *context)
{
    const workload *work = table->work;
    size_t count = work->directory_count;
    client *clients = calloc(count, sizeof *clients);
    if (!clients)
        child_fail("%s", strerror(ENOMEM));

    for (size_t i = 0; i < count; i++) {
        clients[i] = (client){.table = table,
                              .index = process * count + i,
                              .directory = work->directories[i],
                              .size = workload_share(work, i),
                              .routine = routine,
                              .context = context};
        int rc = scratch_create(clients[i].directory, &clients[i].scratch);
        if (rc < 0)
            child_fail("cannot make a file in '%s': %s", clients[i].directory, strerror(-rc));
    }
    /* Nothing that can fail starts until all files are nameless: a failure kills everyone. */
    pthread_barrier_wait(&table->files_made);

    for (size_t i = 0; i < count; i++) {
        int error = pthread_create(&clients[i].thread, NULL, run_client, &clients[i]);
        if (error)
            child_fail("cannot start a thread: %s", strerror(error));
    }
    for (size_t i = 0; i < count; i++) {
        pthread_join(clients[i].thread, NULL);
        scratch_close(&clients[i].scratch);
    }
    free(clients);
}
