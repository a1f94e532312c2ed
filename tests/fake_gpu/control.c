/* Settings, counts, planned failures and misuses. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

struct fake_machine fake_machine = {.lock = PTHREAD_MUTEX_INITIALIZER};

typedef struct {
    const char *name;
    int64_t *value;
    int64_t initial;
} variable;

#define SETTING_ROW(name, initial) {#name, &machine.name, initial},
#define COUNT_ROW(name) {#name, &machine.name, 0},
static const variable settings[] = {FAKE_GPU_SETTINGS(SETTING_ROW){0}};
static const variable holdings[] = {FAKE_GPU_HOLDINGS(COUNT_ROW){0}};
static const variable totals[] = {FAKE_GPU_TOTALS(COUNT_ROW){0}};

#define CUDA_ROW(name, parameters) {#name, &(int64_t){0}, 0},
#define CUFILE_ROW(result, name, parameters) CUDA_ROW(name, parameters)
static const variable calls[] = {CUDA_ROW(copy, ) FERRY_CUDA_CALLS(CUDA_ROW) FERRY_CUFILE_CALLS(
    CUFILE_ROW) FERRY_CUFILE_OPTIONAL_CALLS(CUFILE_ROW){0}};

static struct {
    bool is_armed;
    const variable *call; /* NULL for any. */
    unsigned skipped;
    const char *failed;
} plan;

static char misuse[256];

int fake_lock(void)
{
    return pthread_mutex_lock(&machine.lock);
}

void fake_unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&machine.lock);
}

void *must_allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

static const variable *find(const variable *table, const char *name)
{
    for (; table->name; table++)
        if (strcmp(table->name, name) == 0)
            return table;
    return NULL;
}

static const variable *must_find(const variable *table, const char *name)
{
    const variable *found = find(table, name);
    if (!found) {
        fprintf(stderr, "fake GPU: nothing is called %s\n", name);
        abort();
    }
    return found;
}

static void restore(const variable *table)
{
    for (; table->name; table++)
        *table->value = table->initial;
}

void fake_gpu_set(const char *setting, int64_t value)
{
    LOCKED;
    *must_find(settings, setting)->value = value;
}

void fake_gpu_reset(void)
{
    fake_gpu_stop_failing();
    LOCKED;
    restore(settings);
    restore(totals);
    restore(calls);
}

int64_t fake_gpu_count(const char *name)
{
    LOCKED;
    const variable *table = find(holdings, name) ? holdings : find(totals, name) ? totals : calls;
    return *must_find(table, name)->value;
}

const char *fake_gpu_leftovers(void)
{
    static char text[512];
    LOCKED;
    size_t length = 0;
    text[0] = '\0';
    for (const variable *each = holdings; each->name; each++)
        if (*each->value)
            length += snprintf(text + length, sizeof text - length, "%s=%lld ", each->name,
                               (long long)*each->value);
    return text;
}

int fake_misuse(int code, const char *call, const char *what)
{
    if (!misuse[0])
        snprintf(misuse, sizeof misuse, "%s: %s", call, what);
    return code;
}

const char *fake_gpu_take_misuse(void)
{
    static char taken[sizeof misuse];
    LOCKED;
    memcpy(taken, misuse, sizeof taken);
    misuse[0] = '\0';
    return taken;
}

void fake_gpu_fail(const char *name, unsigned skipped)
{
    LOCKED;
    plan.is_armed = true;
    plan.call = name ? must_find(calls, name) : NULL;
    plan.skipped = skipped;
    plan.failed = NULL;
}

const char *fake_gpu_stop_failing(void)
{
    LOCKED;
    plan.is_armed = false;
    memset(machine.is_ruined, 0, sizeof machine.is_ruined);
    return plan.failed;
}

bool fake_should_fail(const char *call)
{
    const variable *row = must_find(calls, call);
    ++*row->value;
    if (!plan.is_armed || (plan.call && plan.call != row) || plan.skipped-- > 0)
        return false;
    plan.is_armed = false;
    plan.failed = row->name;
    return true;
}

static void lock_for_fork(void)
{
    fake_lock();
}

static void unlock_in_parent(void)
{
    fake_unlock(NULL);
}

static void unlock_in_child(void)
{
    machine.is_forked = machine.is_initialized;
    fake_unlock(NULL);
}

__attribute__((constructor)) static void power_on(void)
{
    restore(settings);
    pthread_atfork(lock_for_fork, unlock_in_parent, unlock_in_child);
    const char *wanted = getenv("FAKE_GPU");
    char text[256];
    snprintf(text, sizeof text, "%s", wanted ? wanted : "");
    for (char *rest = text, *value; (value = strsep(&rest, ",")) && *value;) {
        const char *name = strsep(&value, "=");
        fake_gpu_set(name, value ? strtoll(value, NULL, 10) : 1);
    }
}

__attribute__((destructor)) static void power_off(void)
{
    const char *unclaimed = fake_gpu_take_misuse();
    if (*unclaimed)
        fprintf(stderr, "fake GPU: misuse of %s\n", unclaimed);
    if (machine.audit && *fake_gpu_leftovers())
        fprintf(stderr, "fake GPU: left at exit: %s\n", fake_gpu_leftovers());
}
