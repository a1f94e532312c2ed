#include "tune/grid.h"

#include <sched.h>
#include <string.h>

static const char *const backends[] = {NULL, "uring", "aio", "threads"};
enum { LAST_BACKEND = sizeof backends / sizeof *backends - 1, MOST_THREADS = 8 };

const char *knob_name(knob which)
{
    static const char *const names[] = {"backend", "block_size",    "queue_depth",
                                        "threads", "single_submit", "overlap_events"};
    return names[which];
}

short_text knob_text(knob which, uint32_t value)
{
    if (which == KNOB_BLOCK_SIZE)
        return text_of_size(value);
    short_text shown;
    if (which == KNOB_BACKEND)
        snprintf(shown.text, sizeof shown.text, "%s", value ? backends[value] : "auto");
    else if (which == KNOB_SINGLE_SUBMIT || which == KNOB_OVERLAP_EVENTS)
        snprintf(shown.text, sizeof shown.text, "%s", value == FERRY_ON ? "on" : "off");
    else
        snprintf(shown.text, sizeof shown.text, "%u", value);
    return shown;
}

setting setting_of(const ferry_engine_options *options)
{
    uint32_t backend = options->backend ? LAST_BACKEND : 0;
    while (backend && strcmp(options->backend, backends[backend]) != 0)
        backend--;
    return (setting){{backend, (uint32_t)options->block_size, options->queue_depth,
                      options->threads, options->single_submit, options->overlap_events}};
}

ferry_engine_options setting_options(const setting *chosen, const ferry_engine_options *base)
{
    ferry_engine_options options = *base;
    options.backend = backends[chosen->value[KNOB_BACKEND]];
    options.block_size = chosen->value[KNOB_BLOCK_SIZE];
    options.queue_depth = chosen->value[KNOB_QUEUE_DEPTH];
    options.threads = chosen->value[KNOB_THREADS];
    options.single_submit = (ferry_switch)chosen->value[KNOB_SINGLE_SUBMIT];
    options.overlap_events = (ferry_switch)chosen->value[KNOB_OVERLAP_EVENTS];
    return options;
}

bool setting_equals(const setting *a, const setting *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

size_t axis_find(const axis *along, uint32_t value)
{
    size_t place = 0;
    while (place < along->count && along->values[place] != value)
        place++;
    return place;
}

bool axis_add(axis *along, uint32_t value)
{
    if (axis_find(along, value) < along->count)
        return true;
    if (along->count == MOST_VALUES)
        return false;
    size_t place = along->count++;
    for (; place && along->values[place - 1] > value; place--)
        along->values[place] = along->values[place - 1];
    along->values[place] = value;
    return true;
}

static axis working_backends(void)
{
    axis found = {0};
    for (uint32_t backend = 1; backend <= LAST_BACKEND; backend++) {
        const ferry_engine_options options = {
            .struct_size = sizeof options, .backend = backends[backend], .threads = 1};
        ferry_engine *engine = NULL;
        if (ferry_engine_create(&options, &engine) == 0)
            axis_add(&found, backend);
        ferry_engine_free(engine);
    }
    return found;
}

static axis thread_counts(void)
{
    cpu_set_t allowed;
    uint32_t processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                              ? (uint32_t)CPU_COUNT(&allowed)
                              : MOST_THREADS;
    axis counts = {0};
    for (uint32_t threads = 1; threads <= processors && threads <= MOST_THREADS; threads *= 2)
        axis_add(&counts, threads);
    return counts;
}

static axis usual_values(knob which)
{
    switch (which) {
    case KNOB_BACKEND:
        return working_backends();
    case KNOB_BLOCK_SIZE:
        return (axis){{256 << 10, 1 << 20, 4 << 20, 16 << 20}, 4};
    case KNOB_QUEUE_DEPTH:
        return (axis){{8, 32, 128}, 3};
    case KNOB_THREADS:
        return thread_counts();
    default:
        return (axis){{FERRY_ON, FERRY_OFF}, 2};
    }
}

void grid_complete(grid *space, const ferry_engine_options *fixed,
                   const ferry_engine_options *in_effect)
{
    const setting pins = setting_of(fixed);
    space->defaults = setting_of(in_effect);
    for (knob which = 0; which < KNOB_COUNT; which++) {
        axis *along = &space->axes[which];
        if (pins.value[which]) {
            *along = (axis){{pins.value[which]}, 1};
        } else if (!along->count) {
            *along = usual_values(which);
            axis_add(along, space->defaults.value[which]);
        }
    }
}

size_t grid_size(const grid *space)
{
    size_t size = 1;
    for (knob which = 0; which < KNOB_COUNT; which++)
        size *= space->axes[which].count;
    return size;
}

setting grid_point(const grid *space, size_t index)
{
    setting point;
    for (knob which = 0; which < KNOB_COUNT; which++) {
        const axis *along = &space->axes[which];
        point.value[which] = along->values[index % along->count];
        index /= along->count;
    }
    return point;
}
