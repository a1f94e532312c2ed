#include "engine/api/supersede.h"

#include <string.h>

/* By name, since the file may not exist yet. One of that name elsewhere costs only a wait. */
static bool is_being_emptied(ferry_engine *engine, const char *name)
{
    FERRY_LIST_EACH (link, &engine->emptying)
        if (strcmp(FERRY_OWNER(link, ferry_file, in_emptying)->replacement.target.name, name) == 0)
            return true;
    return false;
}

/* Returns whether any is still busy. */
static bool stop_writers(ferry_engine *engine, ferry_target *target)
{
    bool is_busy = false;
    FERRY_LIST_EACH (link, &engine->files) {
        ferry_file *file = FERRY_OWNER(link, ferry_file, membership);
        if (file->device != target->old.st_dev || file->inode != target->old.st_ino ||
            file->replacement.method != FERRY_IN_PLACE)
            continue;
        is_busy |= file->state == FERRY_FILE_CLOSING;
        if (file->state != FERRY_FILE_OPEN)
            continue;
        if (!file->is_superseded) {
            file->is_superseded = true;
            file->replacement.is_unfinished = false;
            /* The later save inherits a name that is still to be synced, or removed. */
            target->exists &= file->replacement.target.exists;
        }
        if (!ferry_list_empty(&file->requests)) {
            file->awaited = 0;
            is_busy = true;
        }
    }
    return is_busy;
}

void ferry_supersede_begin(ferry_file *file)
{
    ferry_engine *engine = file->engine;
    pthread_mutex_lock(&engine->lock);
    if (ferry_list_empty(&file->in_emptying)) {
        while (is_being_emptied(engine, file->replacement.target.name))
            pthread_cond_wait(&engine->file_changed, &engine->lock);
        ferry_list_push_back(&engine->emptying, &file->in_emptying);
    }
    pthread_mutex_unlock(&engine->lock);
}

int ferry_supersede(void *context, ferry_target *target, bool looks_again)
{
    ferry_file *file = context;
    ferry_engine *engine = file->engine;
    ferry_supersede_begin(file);
    const int rc = looks_again ? ferry_target_inspect(target) : 0;
    if (rc < 0 || !ferry_target_is_emptied(target))
        return rc;
    pthread_mutex_lock(&engine->lock);
    while (stop_writers(engine, target))
        pthread_cond_wait(&engine->file_changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    return 0;
}

void ferry_supersede_end(ferry_file *file)
{
    if (ferry_list_empty(&file->in_emptying))
        return;
    ferry_list_remove(&file->in_emptying);
    pthread_cond_broadcast(&file->engine->file_changed);
}
