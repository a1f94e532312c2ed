#include "engine/api/fork.h"

#include "base/error.h"
#include "engine/core/file.h"
#include "engine/crew.h"
#include "engine/queue/schedule.h"
#include "os/process.h"
#include "os/wait.h"

_Atomic bool ferry_fork_moves_pages;

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static ferry_link engines = {&engines, &engines};
static _Atomic unsigned fork_edges; /* Odd while a fork is under way. */
static int handler_error;

static void lock_everything(void)
{
    pthread_mutex_lock(&registry_lock);
    FERRY_LIST_EACH (link, &engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        pthread_mutex_lock(&engine->start_lock);
        pthread_mutex_lock(&engine->lock);
    }
    fork_edges++;
}

static void unlock_everything(void)
{
    fork_edges++;
    FERRY_LIST_EACH (link, &engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        pthread_mutex_unlock(&engine->lock);
        pthread_mutex_unlock(&engine->start_lock);
    }
    pthread_mutex_unlock(&registry_lock);
}

static void repair_child(void)
{
    FERRY_LIST_EACH (link, &engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        ferry_workers_forget(engine);
        ferry_schedule_reset(engine);
        ferry_condition_init(&engine->file_changed);
        FERRY_LIST_EACH (member, &engine->files)
            ferry_file_inherit(FERRY_OWNER(member, ferry_file, membership));
    }
    unlock_everything();
}

static void install_handlers(void)
{
    ferry_fork_moves_pages = !ferry_kernel_at_least(6, 5);
    handler_error = pthread_atfork(lock_everything, unlock_everything, repair_child);
}

int ferry_fork_prepare_handlers(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    return handler_error ? ferry_errno_error(-handler_error, NULL, "cannot watch for fork") : 0;
}

void ferry_fork_register(ferry_engine *engine)
{
    pthread_mutex_lock(&registry_lock);
    ferry_list_push_back(&engines, &engine->registration);
    pthread_mutex_unlock(&registry_lock);
}

void ferry_fork_unregister(ferry_engine *engine)
{
    pthread_mutex_lock(&registry_lock);
    ferry_list_remove(&engine->registration);
    pthread_mutex_unlock(&registry_lock);
}

unsigned ferry_fork_mark(void)
{
    return fork_edges;
}

bool ferry_fork_may_have_moved_pages(unsigned mark)
{
    return ferry_fork_moves_pages && (mark % 2 || mark != fork_edges);
}
