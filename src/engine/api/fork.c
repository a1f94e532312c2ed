#include "engine/api/fork.h"

#include <stdlib.h>

#include "engine/core/fork_mark.h"
#include "engine/queue/order.h"
#include "engine/queue/schedule.h"
#include "engine/worker.h"
#include "os/process.h"

static ferry_link *locked_engines;
static int handler_error;

static void before_fork(void)
{
    locked_engines = ferry_engines_lock();
    ferry_fork_note_edge();
}

static void after_fork(void)
{
    ferry_fork_note_edge();
    ferry_engines_unlock();
}

/* Nothing is running it here. */
static void end_request(ferry_request *request)
{
    free(request->error);
    request->status = ferry_system_error(-ECANCELED, request->file->path,
                                         "the request belongs to the process that forked this one");
    request->error = ferry_error_save();
    request->phase = FERRY_FINISHED;
    ferry_latch_open(&request->done);
    ferry_request_free(request);
}

static void repair_file(ferry_file *file)
{
    FERRY_LIST_EACH (link, &file->requests)
        end_request(FERRY_OWNER(link, ferry_request, in_file));
    ferry_file_forget_failures(file);
    ferry_list_init(&file->claims);
    ferry_order_reset(file);
    file->size_queries = 0;
    file->is_syncing = false;

    if (file->state == FERRY_FILE_CLOSING) {
        /* Another thread was closing its descriptors, so their numbers can't be trusted. */
        file->state = FERRY_FILE_CLOSED;
    } else if (file->state == FERRY_FILE_OPEN && file->is_writable) {
        /* Its locks would be shared with the parent's, and exclude nothing. */
        if (file->is_private)
            ferry_replacement_forget(&file->replacement);
        ferry_file_release_descriptors(file);
        file->state = FERRY_FILE_INHERITED;
    }
}

static void repair_child(void)
{
    FERRY_LIST_EACH (link, locked_engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        ferry_workers_forget(engine);
        ferry_schedule_reset(engine);
        ferry_condition_init(&engine->file_changed);
        ferry_list_init(&engine->emptying);
        FERRY_LIST_EACH (member, &engine->files)
            repair_file(FERRY_OWNER(member, ferry_file, membership));
    }
    after_fork();
}

static void install_handlers(void)
{
    ferry_fork_moves_pages = !ferry_kernel_at_least(6, 5);
    handler_error = pthread_atfork(before_fork, after_fork, repair_child);
}

int ferry_fork_prepare_handlers(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    return handler_error ? ferry_errno_error(-handler_error, NULL, "cannot watch for fork") : 0;
}
