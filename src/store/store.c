/*
 * The store's calls. Each submits its requests under the store's lock, and the engine keeps
 * overlapping requests in that order. So freed space can be handed out again at once, and nobody
 * waits for a request while holding the lock.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "engine/api/engine.h"
#include "engine/api/request.h"
#include "engine/core/callbacks.h"
#include "os/file_system.h"
#include "os/wait.h"
#include "store/reservation.h"
#include "store/scratch.h"
#include "store/table.h"
#include "store/value_io.h"

/* A put or a get, from its start until all before it have finished too. */
typedef struct ferry_operation {
    ferry_link link;
    uint64_t number;
    ferry_request *request;
    ferry_entry *entry; /* If it is that entry's latest put. */
} ferry_operation;

struct ferry_store {
    ferry_engine *engine; /* The files keep it alive. */
    pid_t process;
    uint64_t capacity;

    pthread_mutex_t lock; /* Guards the rest. Taken before the engine's. */
    bool is_closed;
    ferry_table table;
    ferry_space space;
    uint64_t reserved, reserved_more; /* By the two calls that reserve. */
    uint64_t last_number;
    ferry_link operations; /* Oldest first. */
    ferry_link unreported; /* Puts that failed before anyone waited for them. */
};

/* ---- Operations ---- */

static ferry_operation *operation_at(const ferry_link *link)
{
    return FERRY_OWNER(link, ferry_operation, link);
}

static void free_operation(ferry_operation *operation)
{
    ferry_list_remove(&operation->link);
    ferry_request_free(operation->request);
    free(operation);
}

static void forget_put(ferry_entry *entry)
{
    if (entry->operation)
        entry->operation->entry = NULL;
    ferry_request_free(entry->put);
    entry->operation = NULL;
    entry->put = NULL;
}

static void retire_finished(ferry_store *store)
{
    FERRY_LIST_EACH (link, &store->operations) {
        ferry_operation *operation = operation_at(link);
        if (!ferry_request_done(operation->request))
            return;
        store->space.settled = operation->number;
        if (operation->entry && ferry_request_has_failed(operation->request))
            operation->entry->operation = NULL;
        else if (operation->entry)
            forget_put(operation->entry);
        if (ferry_request_needs_report(operation->request))
            ferry_list_move_to_back(&store->unreported, link);
        else
            free_operation(operation);
    }
}

static int start_operation(ferry_store *store, ferry_entry *entry, ferry_intent intent,
                           const ferry_place *place, const ferry_segment *memory,
                           ferry_request **request)
{
    ferry_operation *operation = calloc(1, sizeof *operation);
    if (!operation)
        return ferry_no_memory();
    const bool is_put = intent != FERRY_READING;
    int rc = ferry_value_io_start(store->engine, intent, place, memory, is_put ? NULL : entry->put,
                                  &operation->request);
    if (rc < 0) {
        free(operation);
        return rc;
    }
    entry->last_use = operation->number = ++store->last_number;
    ferry_list_push_back(&store->operations, &operation->link);
    if (is_put) {
        forget_put(entry);
        operation->entry = entry;
        entry->operation = operation;
        entry->put = ferry_request_retain(operation->request);
    }
    if (request)
        *request = ferry_request_retain(operation->request);
    return 0;
}

/* ---- Entering and leaving ---- */

static bool is_inherited(const ferry_store *store)
{
    return store->process != getpid();
}

/* Locks the store if it returns 0. */
static int enter(ferry_store *store)
{
    if (!store)
        return ferry_argument_error(-EINVAL, NULL, "store is NULL");
    if (is_inherited(store))
        return ferry_argument_error(-EBADF, NULL,
                                    "the store belongs to the process that forked this one");
    ferry_lock_deferring_callbacks(&store->lock);
    if (store->is_closed) {
        ferry_unlock_running_callbacks(&store->lock);
        return ferry_argument_error(-EBADF, NULL, "the store is closed");
    }
    retire_finished(store);
    return 0;
}

static int leave(ferry_store *store, int rc)
{
    ferry_space_trim(&store->space);
    ferry_unlock_running_callbacks(&store->lock);
    return rc;
}

/* As enter(). *entry is NULL for a key that is not there. */
static int enter_at(ferry_store *store, const void *key, size_t key_size, ferry_entry **entry)
{
    if (key_size > FERRY_MAX_KEY_SIZE)
        return ferry_argument_error(-EINVAL, NULL, "a key may have %d bytes, not %zu",
                                    FERRY_MAX_KEY_SIZE, key_size);
    if (key_size && !key)
        return ferry_argument_error(-EINVAL, NULL, "key is NULL");
    int rc = enter(store);
    if (rc == 0)
        *entry = ferry_table_find(&store->table, key, key_size);
    return rc;
}

/* As enter(), for a key that must be there. */
static int enter_known(ferry_store *store, const void *key, size_t key_size, ferry_entry **entry)
{
    int rc = enter_at(store, key, key_size, entry);
    if (rc < 0 || *entry)
        return rc;
    ferry_unlock_running_callbacks(&store->lock);
    return ferry_argument_error(-ENOENT, NULL, "the store has no such key");
}

/* ---- Values ---- */

static const char *first_directory(const ferry_store *store)
{
    return ferry_file_get_facts(store->space.volumes->paged.file).path;
}

static int overwrite(ferry_store *store, ferry_entry *entry, const ferry_segment *source,
                     ferry_request **request)
{
    const ferry_place old = entry->place;
    const uint64_t old_use = entry->last_use;
    const uint64_t live_bytes = store->space.live_bytes - old.size + source->size;
    if (store->capacity && live_bytes > store->capacity)
        return ferry_system_error(-ENOSPC, first_directory(store),
                                  "cannot store %zu bytes: the store would hold %" PRIu64
                                  ", and its capacity is %" PRIu64,
                                  source->size, live_bytes, store->capacity);
    ferry_place place;
    int rc = ferry_space_place(&store->space, source, &old, &place);
    if (rc < 0)
        return rc;
    rc = start_operation(store, entry, FERRY_WRITING, &place, source, request);
    if (place.extents != old.extents)
        ferry_area_release(rc == 0 ? old.extents : place.extents, old_use);
    if (rc == 0) {
        entry->place = place;
        store->space.live_bytes = live_bytes;
    }
    return rc;
}

int ferry_store_put(ferry_store *store, const void *key, size_t key_size,
                    const ferry_segment *source, ferry_request **request)
{
    if (request)
        *request = NULL;
    ferry_entry *entry = NULL;
    int rc = ferry_value_io_check(source, false);
    if (rc == 0)
        rc = enter_at(store, key, key_size, &entry);
    if (rc < 0)
        return rc;
    const bool is_new = !entry;
    if (is_new && !(entry = ferry_table_add(&store->table, key, key_size)))
        return leave(store, ferry_no_memory());
    rc = overwrite(store, entry, source, request);
    if (rc < 0 && is_new)
        ferry_table_remove(&store->table, entry);
    return leave(store, rc);
}

int ferry_store_get(ferry_store *store, const void *key, size_t key_size, const ferry_segment *into,
                    ferry_request **request)
{
    if (request)
        *request = NULL;
    ferry_entry *entry = NULL;
    int rc = ferry_value_io_check(into, true);
    if (rc == 0)
        rc = enter_known(store, key, key_size, &entry);
    if (rc != 0)
        return rc;
    if (into->size != entry->place.size)
        rc = ferry_argument_error(-EINVAL, NULL,
                                  "the value has %" PRIu64 " bytes, but the destination has %zu",
                                  entry->place.size, into->size);
    else
        rc = start_operation(store, entry, FERRY_READING, &entry->place, into, request);
    return leave(store, rc);
}

int ferry_store_delete(ferry_store *store, const void *key, size_t key_size)
{
    ferry_entry *entry = NULL;
    int rc = enter_known(store, key, key_size, &entry);
    if (rc < 0)
        return rc;
    forget_put(entry);
    ferry_area_release(entry->place.extents, entry->last_use);
    store->space.live_bytes -= entry->place.size;
    ferry_table_remove(&store->table, entry);
    return leave(store, 0);
}

int ferry_store_value_size(ferry_store *store, const void *key, size_t key_size, uint64_t *size)
{
    ferry_entry *entry = NULL;
    int rc = size ? enter_known(store, key, key_size, &entry)
                  : ferry_argument_error(-EINVAL, NULL, "size is NULL");
    if (rc < 0)
        return rc;
    *size = entry->place.size;
    return leave(store, 0);
}

int ferry_store_each_key(ferry_store *store,
                         int (*visit)(const void *key, size_t key_size, void *context),
                         void *context)
{
    int rc = visit ? enter(store) : ferry_argument_error(-EINVAL, NULL, "visit is NULL");
    if (rc < 0)
        return rc;
    const ferry_link *order = &store->table.order;
    for (const ferry_link *link = order->next; rc == 0 && link != order; link = link->next) {
        const ferry_entry *entry = FERRY_OWNER(link, ferry_entry, in_order);
        rc = visit(entry->key, entry->key_size, context);
    }
    return leave(store, rc);
}

/* ---- The store as a whole ---- */

int ferry_store_create(ferry_engine *engine, const char *const *directories, size_t count,
                       const ferry_store_options *given, ferry_store **out)
{
    if (out)
        *out = NULL;
    if (count == 0 || count > FERRY_MAX_DIRECTORIES)
        return ferry_argument_error(-EINVAL, NULL, "a store needs 1 to %d directories, not %zu",
                                    FERRY_MAX_DIRECTORIES, count);
    if (!directories || !out)
        return ferry_argument_error(-EINVAL, NULL, "%s is NULL", out ? "directories" : "store");
    for (size_t i = 0; i < count; i++)
        if (!directories[i])
            return ferry_argument_error(-EINVAL, NULL, "directory %zu is NULL", i);
    ferry_store_options options;
    int rc = ferry_sized_import(&options, sizeof options, given, "ferry_store_options");
    if (rc == 0)
        rc = ferry_engine_resolve(&engine);
    if (rc < 0)
        return rc;

    ferry_store *store = calloc(1, sizeof *store);
    if (!store)
        return ferry_no_memory();
    store->engine = engine;
    store->process = getpid();
    store->capacity = options.capacity;
    pthread_mutex_init(&store->lock, NULL);
    ferry_table_init(&store->table);
    ferry_list_init(&store->operations);
    ferry_list_init(&store->unreported);
    rc = ferry_space_open(&store->space, engine, directories, count);
    if (rc == 0)
        rc = ferry_space_reserve(&store->space, options.capacity);
    if (rc == 0)
        *out = store;
    else
        ferry_store_free(store);
    return rc;
}

static int reserve(ferry_store *store, uint64_t own, uint64_t more)
{
    const uint64_t bytes = own > FERRY_MAX_OFFSET ? own : own + more;
    int rc = 0;
    if (!store->capacity)
        rc = ferry_space_reserve(&store->space, bytes);
    else if (bytes > store->capacity)
        rc =
            ferry_system_error(-ENOSPC, first_directory(store),
                               "cannot reserve %" PRIu64 " bytes: the store's capacity is %" PRIu64,
                               bytes, store->capacity);
    if (rc == 0) {
        store->reserved = own;
        store->reserved_more = more;
    }
    return rc;
}

int ferry_store_reserve(ferry_store *store, uint64_t bytes)
{
    int rc = enter(store);
    return rc < 0 ? rc : leave(store, reserve(store, bytes, store->reserved_more));
}

int ferry_store_reserve_more(ferry_store *store, int64_t bytes)
{
    int rc = enter(store);
    if (rc < 0)
        return rc;
    return leave(store, reserve(store, store->reserved, store->reserved_more + (uint64_t)bytes));
}

int ferry_store_get_stats(ferry_store *store, ferry_store_stats *out)
{
    int rc = enter(store);
    if (rc < 0)
        return rc;
    ferry_space_trim(&store->space);
    ferry_store_stats stats = {.keys = store->table.count, .live_bytes = store->space.live_bytes};
    for (size_t i = 0; i < store->space.count; i++) {
        const ferry_volume *volume = &store->space.volumes[i];
        stats.disk_bytes += ferry_scratch_disk_bytes(volume->paged.file) +
                            ferry_scratch_disk_bytes(volume->packed.file);
        const int fd = ferry_file_get_facts(volume->paged.file).fd;
        stats.directories_in_memory |= (uint64_t)ferry_fd_is_in_memory(fd) << i;
    }
    return leave(store, ferry_sized_export(out, &stats, sizeof stats, "ferry_store_stats"));
}

/* With the store locked, which it lets go of while waiting. Returns whether it was in time. */
static bool drain(ferry_store *store, int64_t timeout_ns)
{
    const int64_t start_ns = ferry_now_ns();
    const uint64_t last = store->last_number;
    for (bool in_time = true;;) {
        retire_finished(store);
        if (ferry_list_empty(&store->operations) ||
            /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed operation has left the list */
            operation_at(store->operations.next)->number > last)
            return true;
        if (!in_time)
            return false;
        ferry_request *oldest = ferry_request_retain(operation_at(store->operations.next)->request);
        pthread_mutex_unlock(&store->lock);
        in_time = ferry_request_wait_quietly(oldest, ferry_time_left_ns(timeout_ns, start_ns));
        ferry_request_free(oldest);
        pthread_mutex_lock(&store->lock);
    }
}

int ferry_store_drain(ferry_store *store, int64_t timeout_ns)
{
    if (!store)
        return ferry_argument_error(-EINVAL, NULL, "store is NULL");
    if (is_inherited(store))
        return 0;
    ferry_lock_deferring_callbacks(&store->lock);
    const bool drained = drain(store, timeout_ns);
    return leave(store,
                 drained ? 0 : ferry_system_error(-ETIMEDOUT, NULL, "requests are still running"));
}

/* With the store locked and no request running. Leaves the files for the caller to destroy. */
static ferry_space empty_out(ferry_store *store)
{
    FERRY_LIST_EACH (link, &store->table.order)
        forget_put(FERRY_OWNER(link, ferry_entry, in_order));
    ferry_table_destroy(&store->table);
    FERRY_LIST_EACH (link, &store->operations)
        free_operation(operation_at(link));
    FERRY_LIST_EACH (link, &store->unreported)
        free_operation(operation_at(link));
    const ferry_space space = store->space;
    store->space = (ferry_space){0};
    return space;
}

int ferry_store_close(ferry_store *store)
{
    if (!store)
        return ferry_argument_error(-EINVAL, NULL, "store is NULL");
    int rc = 0;
    if (!is_inherited(store)) {
        pthread_mutex_lock(&store->lock);
        store->is_closed = true;
        drain(store, FERRY_FOREVER);
        FERRY_LIST_EACH (link, &store->unreported) {
            ferry_request *request = operation_at(link)->request;
            if (rc == 0 && ferry_request_needs_report(request))
                rc = ferry_request_wait(request, 0);
        }
    } else if (pthread_mutex_trylock(&store->lock) != 0) {
        return 0; /* The fork caught another thread changing it, so it is left as it is. */
    }
    ferry_space space = empty_out(store);
    pthread_mutex_unlock(&store->lock);
    /* This may stop the workers, and one may be waiting for the lock in a callback. */
    ferry_space_destroy(&space);
    return rc;
}

void ferry_store_free(ferry_store *store)
{
    if (!store)
        return;
    (void)ferry_store_close(store);
    if (!is_inherited(store))
        pthread_mutex_destroy(&store->lock);
    free(store);
}
