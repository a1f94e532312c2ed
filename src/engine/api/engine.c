#include "engine/api/engine.h"

#include <stdio.h>
#include <string.h>

#include "backend/backends.h"
#include "base/error.h"
#include "base/sized.h"
#include "config/options.h"
#include "config/settings.h"
#include "engine/api/fork.h"
#include "engine/queue/schedule.h"
#include "engine/worker.h"
#include "gpu/gds.h"

static ferry_engine *_Atomic default_engine;

/* Starts the first of the engine's candidates that works. */
static int start_workers(ferry_engine *engine)
{
    int rc = -ENOENT;
    char reasons[sizeof engine->fallback_reason];
    memcpy(reasons, engine->fallback_reason, sizeof reasons);
    for (const ferry_backend *const *each = engine->candidates; *each; each++) {
        engine->backend = *each;
        rc = ferry_workers_start(engine);
        if (rc == 0 && each != engine->candidates)
            memcpy(engine->fallback_reason, reasons, sizeof reasons);
        if (rc == 0)
            engine->candidates = each;
        if (rc == 0 || engine->options.backend)
            break;
        const size_t used = strlen(reasons);
        (void)snprintf(reasons + used, sizeof reasons - used, "%s%s: %s", used ? "; " : "",
                       (*each)->name, ferry_last_error()->reason);
    }
    return rc;
}

static const ferry_backend *const *skip_to(const ferry_backend *const *backends, const char *name)
{
    while (name && *backends && strcmp(name, (*backends)->name) != 0)
        backends++;
    return backends;
}

int ferry_engine_create_on(const ferry_backend *const *backends,
                           const ferry_engine_options *options, ferry_engine **out)
{
    if (!out)
        return ferry_argument_error(-EINVAL, NULL, "engine is NULL");
    *out = NULL;
    ferry_engine *engine = ferry_engine_allocate();
    if (!engine)
        return ferry_no_memory();
    ferry_schedule_reset(engine);

    int rc = ferry_options_resolve(options, &engine->options);
    if (rc == 0 && engine->options.gds == FERRY_ON && ferry_gds_load() < 0)
        rc = ferry_system_error(-ENODEV, NULL, "cannot use GPUDirect: %s",
                                ferry_last_error()->reason);
    if (rc == 0)
        rc = ferry_fork_prepare_handlers();
    if (rc == 0) {
        engine->candidates = skip_to(backends, engine->options.backend);
        rc = start_workers(engine);
    }
    if (rc < 0) {
        ferry_engine_unreference(engine);
        return rc;
    }
    ferry_engine_register(engine);
    *out = engine;
    return 0;
}

int ferry_engine_create(const ferry_engine_options *options, ferry_engine **engine)
{
    return ferry_engine_create_on(ferry_backends, options, engine);
}

int ferry_engine_resolve(ferry_engine **engine)
{
    if (!*engine)
        *engine = default_engine;
    if (*engine)
        return 0;
    ferry_engine_options options;
    ferry_engine *made = NULL;
    int rc = ferry_settings_of_default_engine(&options);
    if (rc == 0)
        rc = ferry_engine_create(&options, &made);
    if (rc < 0)
        return rc;
    /* Racing costs a spare engine once; a lock here would be one more to repair after fork. */
    ferry_engine *none = NULL;
    if (!atomic_compare_exchange_strong(&default_engine, &none, made))
        ferry_engine_free(made);
    *engine = default_engine;
    return 0;
}

int ferry_engine_ensure_running(ferry_engine *engine)
{
    if (engine->running)
        return 0;
    pthread_mutex_lock(&engine->start_lock);
    int rc = engine->running ? 0 : start_workers(engine);
    pthread_mutex_unlock(&engine->start_lock);
    return rc;
}

void ferry_engine_free(ferry_engine *engine)
{
    if (!engine || --engine->users)
        return;
    pthread_mutex_lock(&engine->start_lock);
    ferry_workers_stop(engine);
    pthread_mutex_unlock(&engine->start_lock);
    ferry_engine_unreference(engine);
}

int ferry_engine_get_options(ferry_engine *engine, ferry_engine_options *options)
{
    int rc = ferry_engine_resolve(&engine);
    if (rc < 0)
        return rc;
    ferry_engine_options in_effect = engine->options;
    in_effect.backend = (*engine->candidates)->name;
    return ferry_sized_export(options, &in_effect, sizeof in_effect, "ferry_engine_options");
}

const char *ferry_engine_fallback_reason(ferry_engine *engine)
{
    return ferry_engine_resolve(&engine) < 0 ? "" : engine->fallback_reason;
}

const char *ferry_engine_gds_reason(ferry_engine *engine)
{
    if (ferry_engine_resolve(&engine) < 0)
        return "";
    if (engine->has_gds_reason)
        return engine->gds_reason;
    return engine->staged_unasked ? "GPUDirect was not asked for: turn gds on, or register memory"
                                  : "";
}

int ferry_engine_get_stats(ferry_engine *engine, ferry_stats *stats)
{
    int rc = ferry_engine_resolve(&engine);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&engine->lock);
    rc = ferry_sized_export(stats, &engine->stats, sizeof engine->stats, "ferry_stats");
    pthread_mutex_unlock(&engine->lock);
    return rc;
}
