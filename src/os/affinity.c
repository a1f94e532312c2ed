#include "os/affinity.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int (*place_count)(void);
    int (*in_parallel)(void);
    int (*own_place)(void);
    int (*place_size)(int place);
    void (*place_processors)(int place, int *processors);
} openmp;

/* Wheels bring their own copies, under names like libgomp-a34b3233.so.1, so there may be several.
 */
typedef struct {
    unsigned to_skip;
    char path[PATH_MAX];
} runtime_search;

static bool binding_was_requested(void)
{
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

static int match_runtime(struct dl_phdr_info *library, size_t size, void *context)
{
    (void)size;
    runtime_search *search = context;
    const char *path = library->dlpi_name;
    if (!(strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp")) ||
        search->to_skip--)
        return 0;
    (void)snprintf(search->path, sizeof search->path, "%s", path);
    return 1;
}

static bool find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address;
}

static cpu_set_t processors_of(const openmp *runtime, int place)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    int processors[CPU_SETSIZE];
    const int count = runtime->place_size(place);
    if (count > CPU_SETSIZE)
        return set;
    runtime->place_processors(place, processors);
    for (int i = 0; i < count; i++)
        CPU_SET(processors[i], &set);
    return set;
}

/* Adds all of this runtime's places, if own is where it has put this thread. */
static void add_places(void *library, const cpu_set_t *own, cpu_set_t *all)
{
    openmp runtime;
    if (!find(library, "omp_get_num_places", &runtime.place_count) ||
        !find(library, "omp_in_parallel", &runtime.in_parallel) ||
        !find(library, "omp_get_place_num", &runtime.own_place) ||
        !find(library, "omp_get_place_num_procs", &runtime.place_size) ||
        !find(library, "omp_get_place_proc_ids", &runtime.place_processors))
        return;
    const int count = runtime.place_count();
    /* Outside a team, a thread is the main one or has inherited its place, which is the first. */
    const int own_place = runtime.in_parallel() ? runtime.own_place() : 0;
    cpu_set_t found = *all;
    bool is_bound = false;
    for (int place = 0; place < count; place++) {
        const cpu_set_t set = processors_of(&runtime, place);
        is_bound |= place == own_place && CPU_EQUAL(&set, own);
        CPU_OR(&found, &found, &set);
    }
    if (is_bound)
        *all = found;
}

bool ferry_affinity_before_openmp(cpu_set_t *processors)
{
    cpu_set_t own, after;
    if (!binding_was_requested() || sched_getaffinity(0, sizeof own, &own) < 0)
        return false;
    *processors = own;
    for (unsigned index = 0;; index++) {
        runtime_search search = {.to_skip = index};
        if (dl_iterate_phdr(match_runtime, &search) != 1)
            break;
        void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        if (library) {
            add_places(library, &own, processors);
            dlclose(library);
        }
    }
    /* LLVM's and Intel's runtimes bind a thread when it first asks them anything. */
    if (sched_getaffinity(0, sizeof after, &after) == 0 && !CPU_EQUAL(&after, &own))
        pthread_setaffinity_np(pthread_self(), sizeof own, &own);
    return !CPU_EQUAL(processors, &own);
}
