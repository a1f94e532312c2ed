#include "engine/core/request.h"

#include <stdlib.h>

ferry_request *ferry_request_allocate(ferry_engine *engine, ferry_intent intent, size_t regions)
{
    ferry_request *request = calloc(1, sizeof *request + regions * sizeof(ferry_region));
    if (!request)
        return NULL;
    request->engine = engine;
    engine->references++;
    request->intent = intent;
    request->references = 1;
    ferry_list_init(&request->in_run_queue);
    return request;
}

void ferry_request_mark_finished(ferry_request *request, ferry_link *finished)
{
    request->phase = FERRY_FINISHED;
    request->has_sleepers = ferry_latch_open(&request->done);
    ferry_list_push_back(finished, &request->in_run_queue);
}

/* NOLINTNEXTLINE(misc-no-recursion): a part is no group, and a source has no source */
void ferry_request_free(ferry_request *request)
{
    if (!request || --request->references)
        return;
    ferry_engine *engine = request->engine;
    if (request->group) {
        for (size_t i = 0; i < request->group->count; i++)
            ferry_request_free(request->group->parts[i]);
        ferry_request_free(request->group->source);
        if (request->group->release)
            request->group->release(request->group->context);
        free(request->group);
    }
    for (size_t i = 0; i < request->region_count; i++)
        free(request->regions[i].strided);
    if (request->spans != &request->only_span)
        free(request->spans);
    free(request->error);
    free(request);
    ferry_engine_unreference(engine);
}
