/* Filling a table of function pointers from a shared library, which then stays loaded. */
#ifndef FERRY_GPU_LIBRARY_H
#define FERRY_GPU_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

typedef struct ferry_symbol {
    const char *name;
    void *pointer; /* To the function pointer. */
    bool is_optional;
} ferry_symbol;

/* Returns 0, or records that what is missing. */
int ferry_library_load(const char *what, const char *soname, const ferry_symbol *symbols,
                       size_t count);

#endif
