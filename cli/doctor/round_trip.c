/* doctor: real transfers, from host memory and from a GPU's, with every byte compared. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <tensorferry.h>

#include "common/pattern.h"
#include "common/text.h"
#include "doctor/checks.h"

/* One byte more, to start at an odd address. */
enum { BUFFER_BYTES = ROUND_TRIP_BYTES + 1 };

typedef struct trip {
    finding *found;
    ferry_engine *engine;
    const scratch_file *file;
    pattern bytes;
    int error;
} trip;

static bool succeeded(trip *self, int rc)
{
    if (rc < 0) {
        self->error = -rc;
        finding_say(self->found, "%s", ferry_last_error()->reason);
    }
    return rc == 0;
}

static bool is_intact(trip *self, const unsigned char *data, size_t size, const char *step)
{
    size_t matched = pattern_match(self->bytes, 0, data, size);
    if (matched < size)
        finding_say(self->found, "byte %zu is wrong after %s", matched, step);
    return matched == size;
}

/* Every leg has new data, so that it can't pass on what an earlier one left. */
static void refill(trip *self, unsigned char *data, size_t size)
{
    self->bytes = pattern_derive(self->bytes ? self->bytes : (pattern)time(NULL), 1);
    pattern_fill(self->bytes, data, size);
}

static bool transfer(trip *self, void *data, const ferry_layout *layout, bool writes)
{
    const ferry_segment segment = {data, ROUND_TRIP_BYTES, 0, layout};
    ferry_file *file = NULL;
    ferry_request *request = NULL;
    scratch_evict(self->file, ROUND_TRIP_BYTES);
    int rc = ferry_file_open(self->engine, self->file->path, FERRY_OPEN_WRITE, &file);
    if (rc == 0)
        rc = (writes ? ferry_write_many : ferry_read_many)(file, &segment, 1, NULL, &request);
    if (rc == 0)
        rc = ferry_request_wait(request, FERRY_FOREVER);
    if (rc == 0)
        rc = ferry_file_sync(file);
    if (rc == 0)
        rc = ferry_file_close(file);
    bool worked = succeeded(self, rc);
    ferry_request_free(request);
    ferry_file_free(file);
    return worked;
}

static bool file_is_intact(trip *self, unsigned char *data)
{
    memset(data, 0, ROUND_TRIP_BYTES);
    scratch_evict(self->file, ROUND_TRIP_BYTES);
    const char *why = NULL;
    const size_t done = scratch_read(self->file, data, ROUND_TRIP_BYTES, 0, &why);
    if (done < ROUND_TRIP_BYTES)
        finding_say(self->found, "cannot read byte %zu back: %s", done, why);
    return done == ROUND_TRIP_BYTES && is_intact(self, data, ROUND_TRIP_BYTES, "a write");
}

static bool host_leg(trip *self, unsigned char *data)
{
    refill(self, data, ROUND_TRIP_BYTES);
    if (!transfer(self, data, NULL, true) || !file_is_intact(self, data))
        return false;
    memset(data, 0, ROUND_TRIP_BYTES);
    return transfer(self, data, NULL, false) && is_intact(self, data, ROUND_TRIP_BYTES, "a read");
}

/* A save needs a name. No signal that can wait gets in before that is removed. */
static bool save_leg(trip *self, const char *directory, unsigned char *data)
{
    enum { SAVED_BYTES = 4097 };
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/.tensorferry-XXXXXX", directory);
    const sigset_t before = block_signals();

    int fd = mkostemp(path, O_CLOEXEC);
    bool worked = fd >= 0;
    if (worked) {
        close(fd);
        refill(self, data, SAVED_BYTES);
        worked = succeeded(self, ferry_write_file(NULL, path, data, SAVED_BYTES, 0, NULL));
        memset(data, 0, SAVED_BYTES);
        worked = worked && succeeded(self, ferry_read_file(NULL, path, data, SAVED_BYTES, 0, NULL));
        unlink(path);
    } else {
        self->error = errno;
        finding_say(self->found, "cannot make a named file: %s", strerror(errno));
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return worked && is_intact(self, data, SAVED_BYTES, "a save");
}

static const char *remedy_for_transfer(int error)
{
    switch (error) {
    case ENOSPC:
    case EDQUOT:
        return "Remove some files or raise the quota.";
    case EFBIG:
        return "Raise the limit on file size: ulimit -f unlimited";
    case ENOMEM:
        return "Free some memory, or raise ulimit -v.";
    case EINVAL:
        return "If the settings turn direct on, set it to auto. If not, try direct = off.";
    default:
        return "Keep no data here until this is understood. Look for errors in dmesg, and try "
               "another TENSORFERRY_BACKEND and another directory.";
    }
}

void check_round_trip(findings *all, const scratch_file *file)
{
    trip self = {.found = findings_add(all, "round_trip", "round trip"), .file = file};
    void *buffer = NULL;
    ferry_stats before = {.struct_size = sizeof before}, after = before;
    bool worked =
        succeeded(&self, ferry_engine_get_stats(NULL, &before)) &&
        succeeded(&self, ferry_buffer_alloc(BUFFER_BYTES, &buffer)) &&
        (!file || (host_leg(&self, buffer) && host_leg(&self, (unsigned char *)buffer + 1))) &&
        save_leg(&self, all->directory, buffer) &&
        succeeded(&self, ferry_engine_get_stats(NULL, &after));
    ferry_buffer_free(buffer, BUFFER_BYTES);
    if (!worked) {
        finding_judge(self.found, SEVERITY_FAILED, remedy_for_transfer(self.error));
        return;
    }
    if (file)
        finding_say(self.found, "%s aligned and unaligned, and ",
                    text_of_size(ROUND_TRIP_BYTES).text);
    finding_say(self.found, "a save: every byte came back");
    finding_number(self.found, "zero_copy_bytes", after.zero_copy_bytes - before.zero_copy_bytes);
    finding_number(self.found, "staged_bytes", after.staged_bytes - before.staged_bytes);
    finding_number(self.found, "cached_bytes", after.cached_bytes - before.cached_bytes);
}

void skip_round_trip(findings *all)
{
    finding *found = findings_add(all, "round_trip", "round trip");
    finding_say(found, "not tried: a mount that cannot rename may not let a file be removed");
    finding_judge(found, SEVERITY_NOTE,
                  "Save a checkpoint here, and run tensorferry verify on it.");
}

static bool gpu_leg(trip *self)
{
    const ferry_layout layout = {.struct_size = sizeof layout, .device_type = FERRY_DEVICE_CUDA};
    void *host = NULL, *gpu = NULL;
    bool worked = succeeded(self, ferry_buffer_alloc(BUFFER_BYTES, &host)) &&
                  succeeded(self, ferry_gpu_alloc(0, ROUND_TRIP_BYTES, &gpu));
    if (worked) {
        refill(self, host, ROUND_TRIP_BYTES);
        worked = succeeded(self, ferry_gpu_copy(gpu, host, ROUND_TRIP_BYTES)) &&
                 transfer(self, gpu, &layout, true) && file_is_intact(self, host);
    }
    if (worked) {
        memset(host, 0, ROUND_TRIP_BYTES);
        worked = succeeded(self, ferry_gpu_copy(gpu, host, ROUND_TRIP_BYTES)) &&
                 transfer(self, gpu, &layout, false) &&
                 succeeded(self, ferry_gpu_copy(host, gpu, ROUND_TRIP_BYTES)) &&
                 is_intact(self, host, ROUND_TRIP_BYTES, "a read");
    }
    ferry_gpu_free(gpu);
    ferry_buffer_free(host, BUFFER_BYTES);
    return worked;
}

bool round_trip_from_gpu(finding *found, const scratch_file *file, ferry_switch gds)
{
    const ferry_engine_options options = {.struct_size = sizeof options, .gds = gds};
    trip self = {.found = found, .file = file, .bytes = pattern_derive((pattern)time(NULL), gds)};
    bool worked = succeeded(&self, ferry_engine_create(&options, &self.engine));
    worked = worked && (!file || gpu_leg(&self));
    ferry_engine_free(self.engine);
    return worked;
}
