/* Creating engines, and keeping their workers running. */
#ifndef FERRY_ENGINE_API_ENGINE_H
#define FERRY_ENGINE_API_ENGINE_H

#include "backend/backend.h"
#include "tensorferry.h"

/* As ferry_engine_create(), choosing among backends, a lasting list that ends with NULL. */
int ferry_engine_create_on(const ferry_backend *const *backends,
                           const ferry_engine_options *options, ferry_engine **engine);

/* Replaces NULL with the default engine, starting that if need be. */
int ferry_engine_resolve(ferry_engine **engine);

/* Starts the workers again in a forked child. */
int ferry_engine_ensure_running(ferry_engine *engine);

#endif
