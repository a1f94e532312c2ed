#include "engine/api/supersede.h"

#include "engine/core/file.h"

/* Returns whether any is still busy. */
static bool stop_writers(ferry_engine *engine, ferry_target *target)
{
    bool is_busy = false;
    FERRY_LIST_EACH (link, &engine->files) {
        ferry_file *file = FERRY_OWNER(link, ferry_file, membership);
        if (!file->is_in_order || file->device != target->old.st_dev ||
            file->inode != target->old.st_ino)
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

void ferry_supersede(void *context, ferry_target *target)
{
    ferry_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    while (stop_writers(engine, target))
        pthread_cond_wait(&engine->file_changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}
