/* Waiting for a file's requests, reporting what nobody waited for, syncing and closing. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/api/supersede.h"
#include "engine/core/file.h"
#include "engine/core/request.h"
#include "engine/queue/order.h"
#include "engine/queue/schedule.h"
#include "os/descriptor.h"

static int reject_null(void)
{
    return ferry_argument_error(-EINVAL, NULL, "file is NULL");
}

/* These helpers are called with the engine locked. */

static bool drain(ferry_file *file, const struct timespec *deadline)
{
    const uint64_t last = file->last_sequence;
    for (bool in_time = true; ferry_order_oldest(file) <= last;) {
        if (!in_time)
            return false;
        file->awaited = ferry_min(file->awaited, last);
        in_time = ferry_condition_wait(&file->engine->file_changed, &file->engine->lock, deadline);
    }
    return true;
}

/* One at a time: of two fsyncs at once, only one may hear of a failure. */
static void await_sync(ferry_file *file)
{
    while (file->is_syncing)
        pthread_cond_wait(&file->engine->file_changed, &file->engine->lock);
}

static void await_descriptor(ferry_file *file)
{
    while (file->is_syncing || file->size_queries)
        pthread_cond_wait(&file->engine->file_changed, &file->engine->lock);
}

/* Returns the first failure that has to be reported; the others count as reported with it. */
static int take_failure(ferry_file *file)
{
    int rc = ferry_sticky_error_report(&file->sticky_error);
    FERRY_LIST_EACH (link, &file->unreported) {
        ferry_request *request = FERRY_OWNER(link, ferry_request, in_file);
        if (rc == 0 && !request->was_awaited)
            rc = ferry_error_restore(request->error, request->status);
    }
    ferry_file_forget_failures(file);
    return rc;
}

/* Returns false if another thread closed it, or was already doing so. */
static bool begin_closing(ferry_file *file)
{
    while (file->state == FERRY_FILE_CLOSING)
        pthread_cond_wait(&file->engine->file_changed, &file->engine->lock);
    if (file->state != FERRY_FILE_OPEN)
        return false;
    file->state = FERRY_FILE_CLOSING;
    drain(file, NULL);
    await_descriptor(file);
    return true;
}

static void end_closing(ferry_file *file)
{
    pthread_mutex_unlock(&file->engine->lock);
    ferry_file_release_descriptors(file);
    pthread_mutex_lock(&file->engine->lock);
    file->state = FERRY_FILE_CLOSED;
    ferry_supersede_end(file);
    pthread_cond_broadcast(&file->engine->file_changed);
}

int ferry_file_size(ferry_file *file, uint64_t *size)
{
    if (!file || !size)
        return file ? ferry_argument_error(-EINVAL, file->path, "size is NULL") : reject_null();
    pthread_mutex_lock(&file->engine->lock);
    int rc = ferry_file_require_open(file);
    if (rc == 0 && file->is_private) {
        *size = file->known_size;
    } else if (rc == 0) {
        file->size_queries++;
        pthread_mutex_unlock(&file->engine->lock);
        rc = ferry_fd_fresh_size(file->fd, file->path, size);
        pthread_mutex_lock(&file->engine->lock);
        if (--file->size_queries == 0 && file->state == FERRY_FILE_CLOSING)
            pthread_cond_broadcast(&file->engine->file_changed);
    }
    pthread_mutex_unlock(&file->engine->lock);
    return rc;
}

int ferry_file_drain(ferry_file *file, int64_t timeout_ns)
{
    if (!file)
        return reject_null();
    struct timespec storage;
    const struct timespec *deadline = ferry_deadline(timeout_ns, &storage);
    pthread_mutex_lock(&file->engine->lock);
    bool drained = timeout_ns ? drain(file, deadline) : ferry_list_empty(&file->requests);
    pthread_mutex_unlock(&file->engine->lock);
    return drained ? 0 : ferry_system_error(-ETIMEDOUT, file->path, "requests are still running");
}

int ferry_file_sync(ferry_file *file)
{
    if (!file)
        return reject_null();
    ferry_engine *engine = file->engine;
    pthread_mutex_lock(&engine->lock);
    drain(file, NULL);
    await_sync(file);
    int rc = ferry_file_require_open(file);
    if (rc < 0) {
        pthread_mutex_unlock(&engine->lock);
        return rc;
    }
    file->is_syncing = true;
    const bool with_name = file->name_needs_sync;
    pthread_mutex_unlock(&engine->lock);

    /* Even after a failed write: the others were asked to be made durable. */
    const int data_rc = ferry_fd_sync(file->fd, file->path);
    const int name_rc = data_rc == 0 && with_name ? ferry_sync_name(file->fd, file->path) : 0;

    pthread_mutex_lock(&engine->lock);
    ferry_sticky_error_keep(&file->sticky_error, data_rc);
    file->name_needs_sync = with_name && name_rc < 0;
    file->is_syncing = false;
    pthread_cond_broadcast(&engine->file_changed);
    rc = take_failure(file);
    pthread_mutex_unlock(&engine->lock);
    return rc < 0 ? rc : name_rc;
}

static int close_descriptor(ferry_file *file)
{
    ferry_gds_close(&file->gds);
    int rc = 0;
    if (file->is_private && !file->is_in_order && !file->is_superseded &&
        file->allocated != file->known_size)
        rc = ferry_fd_resize(file->fd, file->path, file->known_size);
    if (rc == 0 && file->is_private && file->is_durable)
        rc = ferry_replacement_sync(&file->replacement, file->fd);
    if (rc < 0)
        return rc;
    rc = ferry_fd_close(file->fd, file->path);
    file->fd = -1;
    return rc;
}

/* Called without the lock, once nothing else uses the descriptor. */
static int close_checked(ferry_file *file)
{
    const int rc = close_descriptor(file);
    /* A server may report only now that it is full. */
    const char *advice = ferry_replacement_advice(&file->replacement, rc);
    if (*advice)
        return ferry_errno_error(rc, file->path, "cannot finish writing%s", advice);
    if (rc < 0 || !file->is_private)
        return rc;
    /* Before FUSE even tries a rename, it takes the name from a file that is being copied to. */
    if (file->replacement.mount == FERRY_MOUNT_OTHER && file->replacement.method == FERRY_BY_RENAME)
        ferry_supersede_begin(file);
    return ferry_replacement_publish(&file->replacement, file->is_durable);
}

int ferry_file_close(ferry_file *file)
{
    if (!file)
        return reject_null();
    int rc = 0;
    pthread_mutex_lock(&file->engine->lock);
    if (begin_closing(file)) {
        rc = take_failure(file);
        if (rc == 0) {
            pthread_mutex_unlock(&file->engine->lock);
            rc = close_checked(file);
            pthread_mutex_lock(&file->engine->lock);
        }
        end_closing(file);
    } else if (file->state == FERRY_FILE_INHERITED && file->is_private) {
        rc = ferry_file_require_open(file); /* Success would say that it was published. */
    }
    pthread_mutex_unlock(&file->engine->lock);
    return rc;
}

void ferry_file_abort(ferry_file *file)
{
    if (!file)
        return;
    ferry_link finished = FERRY_EMPTY_LIST(finished);
    pthread_mutex_lock(&file->engine->lock);
    const bool is_ours = file->state == FERRY_FILE_OPEN;
    if (is_ours)
        file->state = FERRY_FILE_CLOSING;
    /* Newest first, so that cancelling one does not set the next going. */
    for (ferry_link *link = file->requests.previous, *earlier; link != &file->requests;
         link = earlier) {
        earlier = link->previous;
        ferry_schedule_cancel(FERRY_OWNER(link, ferry_request, in_file), &finished);
    }
    ferry_schedule_alert_workers(file->engine);
    pthread_mutex_unlock(&file->engine->lock);
    ferry_requests_notify(&finished);

    pthread_mutex_lock(&file->engine->lock);
    drain(file, NULL);
    if (is_ours) {
        await_descriptor(file);
        ferry_file_forget_failures(file);
        end_closing(file);
    }
    pthread_mutex_unlock(&file->engine->lock);
}

void ferry_file_free(ferry_file *file)
{
    if (!file)
        return;
    if (file->is_private)
        ferry_file_abort(file);
    else
        (void)ferry_file_close(file);
    ferry_engine *engine = file->engine;
    pthread_mutex_lock(&engine->lock);
    ferry_list_remove(&file->membership);
    pthread_mutex_unlock(&engine->lock);
    free(file->sticky_error.details);
    free(file);
    ferry_engine_free(engine);
}
