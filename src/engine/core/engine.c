#include "engine/core/engine.h"

#include <stdlib.h>

#include "os/wait.h"

static pthread_mutex_t engines_lock = PTHREAD_MUTEX_INITIALIZER;
static ferry_link engines = {&engines, &engines};

ferry_engine *ferry_engine_allocate(void)
{
    ferry_engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return NULL;
    engine->users = 1;
    engine->references = 1;
    pthread_mutex_init(&engine->start_lock, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    ferry_condition_init(&engine->file_changed);
    ferry_list_init(&engine->registration);
    ferry_list_init(&engine->files);
    ferry_list_init(&engine->emptying);
    return engine;
}

void ferry_engine_unreference(ferry_engine *engine)
{
    if (--engine->references)
        return;
    pthread_mutex_lock(&engines_lock);
    ferry_list_remove(&engine->registration);
    pthread_mutex_unlock(&engines_lock);
    pthread_cond_destroy(&engine->file_changed);
    pthread_mutex_destroy(&engine->lock);
    pthread_mutex_destroy(&engine->start_lock);
    free(engine);
}

void ferry_engine_register(ferry_engine *engine)
{
    pthread_mutex_lock(&engines_lock);
    ferry_list_push_back(&engines, &engine->registration);
    pthread_mutex_unlock(&engines_lock);
}

ferry_link *ferry_engines_lock(void)
{
    pthread_mutex_lock(&engines_lock);
    FERRY_LIST_EACH (link, &engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        pthread_mutex_lock(&engine->start_lock);
        pthread_mutex_lock(&engine->lock);
    }
    return &engines;
}

void ferry_engines_unlock(void)
{
    FERRY_LIST_EACH (link, &engines) {
        ferry_engine *engine = FERRY_OWNER(link, ferry_engine, registration);
        pthread_mutex_unlock(&engine->lock);
        pthread_mutex_unlock(&engine->start_lock);
    }
    pthread_mutex_unlock(&engines_lock);
}
