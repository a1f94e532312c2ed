/* What the parts of the simulation share. One lock guards all of it. */
#ifndef FAKE_GPU_MACHINE_H
#define FAKE_GPU_MACHINE_H

#include <pthread.h>

#include "fake_gpu.h"
#include "more_abi.h"

enum { MOST_DEVICES = 8, NO_DEVICE = -1 };

/* Device memory, or page-locked host memory. */
typedef struct region {
    struct region *next;
    char *start, *contents;
    size_t size;
    uint64_t id;
    int device;
    bool is_host, is_managed, is_portable;
    unsigned users; /* Unfinished transfers. */
} region;

#define SETTING_FIELD(name, initial) int64_t name;
#define COUNT_FIELD(name) int64_t name;

#pragma GCC visibility push(default)

extern struct fake_machine {
    pthread_mutex_t lock;
    bool is_initialized, is_forked;
    bool is_ruined[MOST_DEVICES];
    FAKE_GPU_SETTINGS(SETTING_FIELD)
    FAKE_GPU_HOLDINGS(COUNT_FIELD)
    FAKE_GPU_TOTALS(COUNT_FIELD)
} fake_machine;
#define machine fake_machine

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(fake_unlock), unused)) const int locked = fake_lock()
int fake_lock(void);
void fake_unlock(const int *unused);

/* Count a call, and say whether it is the one to fail. */
bool fake_should_fail(const char *call);

/* Remember a misuse, and return code. */
int fake_misuse(int code, const char *call, const char *what);
#define MISUSE(code, what) fake_misuse(code, __func__, what)

/* The device of the calling thread's context, or NO_DEVICE. */
int fake_current_device(void);

region *fake_region_at(const void *address);
bool fake_region_holds(const region *memory, const void *address, size_t size);

#pragma GCC visibility pop

/* How every driver call begins. */
CUresult check_driver(const char *call);
CUresult check_context(const char *call);
/* How it goes on: with a planned failure, or the error of a ruined context. */
CUresult injected_error(const char *call, int device);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const CUresult tried = (call);                                                             \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

/* Zeroed. */
void *must_allocate(size_t size);

#endif
