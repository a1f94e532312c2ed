/* The backends to choose among. */
#ifndef FERRY_BACKEND_BACKENDS_H
#define FERRY_BACKEND_BACKENDS_H

#include "backend/backend.h"

/* Fastest first, ending with NULL. */
extern const ferry_backend *const ferry_backends[];

#endif
