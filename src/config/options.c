#include "config/options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/backends.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "os/process.h"

#define DEFAULT_BLOCK_SIZE (4 * FERRY_MIB)
#define DEFAULT_STAGING_BYTES (64 * FERRY_MIB)
enum { DEFAULT_QUEUE_DEPTH = 64, MOST_DEFAULT_THREADS = 4 };

typedef enum { BACKEND, SIZE, COUNT, SWITCH } knob_type;

typedef struct {
    const char *name, *variable;
    knob_type type;
    size_t place;
    uint64_t least, most, step;
    const char *range;
} knob;

#define KNOB(name, variable, type)                                                                 \
#name, "TENSORFERRY_" #variable, type, offsetof(ferry_engine_options, name)

static const knob knobs[] = {
    {KNOB(backend, BACKEND, BACKEND), 0, 0, 0, "auto, uring, aio or threads"},
    {KNOB(block_size, BLOCK_SIZE, SIZE), FERRY_UNIT, FERRY_GIB, FERRY_UNIT,
     "a multiple of 4 KiB, from 4 KiB to 1 GiB"},
    {KNOB(staging_bytes, STAGING_BYTES, SIZE), FERRY_UNIT, 64 * FERRY_GIB, 1,
     "a size from 4 KiB to 64 GiB"},
    {KNOB(queue_depth, QUEUE_DEPTH, COUNT), 1, 4096, 1, "a whole number from 1 to 4096"},
    {KNOB(threads, THREADS, COUNT), 1, 256, 1, "a whole number from 1 to 256"},
    {KNOB(direct, DIRECT, SWITCH), FERRY_ON, FERRY_OFF, 1, "on, off or auto"},
    {KNOB(single_submit, SINGLE_SUBMIT, SWITCH), FERRY_ON, FERRY_OFF, 1, "on, off or auto"},
    {KNOB(overlap_events, OVERLAP_EVENTS, SWITCH), FERRY_ON, FERRY_OFF, 1, "on, off or auto"},
    {KNOB(gds, GDS, SWITCH), FERRY_ON, FERRY_OFF, 1, "on, off or auto"},
};
static const knob *const knobs_end = knobs + sizeof knobs / sizeof *knobs;

_Static_assert(sizeof(ferry_switch) == sizeof(uint32_t), "switches are stored like counts");

static uint64_t get(const ferry_engine_options *options, const knob *which)
{
    const void *field = (const char *)options + which->place;
    return which->type == SIZE ? *(const uint64_t *)field : *(const uint32_t *)field;
}

static void put(ferry_engine_options *options, const knob *which, uint64_t value)
{
    void *field = (char *)options + which->place;
    if (which->type == SIZE)
        *(uint64_t *)field = value;
    else
        *(uint32_t *)field = (uint32_t)value;
}

static bool allows(const knob *which, uint64_t value)
{
    return value >= which->least && value <= which->most && value % which->step == 0;
}

static const char *trim(const char *text, size_t *length)
{
    static const char blanks[] = " \t\r\n";
    text += strspn(text, blanks);
    for (*length = strlen(text); *length && strchr(blanks, text[*length - 1]);)
        --*length;
    return text;
}

static bool says(const char *text, const char *word)
{
    size_t length;
    text = trim(text, &length);
    return length == strlen(word) && strncasecmp(text, word, length) == 0;
}

/* Returns 0, which no knob allows, for text that is no value. */
static uint64_t parse(const knob *which, const char *text)
{
    if (which->type == SWITCH) {
        static const char *const words[] = {"on", "off", "true", "false", "yes", "no", "1", "0"};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            if (says(text, words[i]))
                return i % 2 ? FERRY_OFF : FERRY_ON;
        return 0;
    }
    size_t length;
    text = trim(text, &length);
    uint64_t value;
    if (which->type == COUNT && strspn(text, "0123456789") != length)
        return 0;
    return ferry_parse_size(text, &value) == 0 ? value : 0;
}

static int reject_text(const char *label, const knob *which, const char *text)
{
    char shown[81];
    size_t length = strnlen(text, sizeof shown - 1);
    for (size_t i = 0; i < length; i++) /* The message stays one line. */
        shown[i] = (char)((unsigned char)text[i] < ' ' ? '?' : text[i]);
    shown[length] = '\0';
    return ferry_argument_error(-EINVAL, NULL, "%s must be %s, not '%s'", label, which->range,
                                shown);
}

/* label is what the user called it. */
static int set(ferry_engine_options *options, const knob *which, const char *label,
               const char *text)
{
    bool is_default = says(text, "auto");
    if (which->type != BACKEND) {
        uint64_t value = is_default ? 0 : parse(which, text);
        if (!is_default && !allows(which, value))
            return reject_text(label, which, text);
        put(options, which, value);
        return 0;
    }
    const char *name = NULL;
    for (const ferry_backend *const *backend = ferry_backends; *backend; backend++)
        if (says(text, (*backend)->name) ||
            (*backend == &ferry_uring_backend && says(text, "io_uring")))
            name = (*backend)->name;
    if (!name && !is_default)
        return reject_text(label, which, text);
    options->backend = name;
    return 0;
}

int ferry_engine_options_set(ferry_engine_options *options, const char *name, const char *text)
{
    if (!name || !text)
        return ferry_argument_error(-EINVAL, NULL, "an option needs a name and a value");
    ferry_engine_options changed;
    int rc = ferry_sized_import(&changed, sizeof changed, options, "ferry_engine_options");
    if (rc < 0)
        return rc;
    for (const knob *which = knobs; which < knobs_end; which++)
        if (strcmp(name, which->name) == 0) {
            rc = set(&changed, which, name, text);
            return rc < 0 ? rc
                          : ferry_sized_export(options, &changed, sizeof changed,
                                               "ferry_engine_options");
        }
    return ferry_argument_error(-EINVAL, NULL, "there is no option called '%.80s'", name);
}

int ferry_options_from_environment(ferry_engine_options *options)
{
    int rc = 0;
    for (const knob *which = knobs; rc == 0 && which < knobs_end; which++) {
        const char *text = secure_getenv(which->variable);
        if (text && !says(text, ""))
            rc = set(options, which, which->variable, text);
    }
    return rc;
}

const char *ferry_option_name(size_t index)
{
    return index < (size_t)(knobs_end - knobs) ? knobs[index].name : NULL;
}

int ferry_check_switch(const char *name, ferry_switch value)
{
    if (value == FERRY_DEFAULT || value == FERRY_ON || value == FERRY_OFF)
        return 0;
    return ferry_argument_error(-EINVAL, NULL, "%s must be a ferry_switch, not %d", name,
                                (int)value);
}

static int check(ferry_engine_options *options)
{
    if (options->gds == FERRY_ON && options->direct == FERRY_OFF)
        return ferry_argument_error(-EINVAL, NULL, "gds can't be on while direct is off");
    for (const knob *which = knobs; which < knobs_end; which++) {
        uint64_t value = which->type == BACKEND ? 0 : get(options, which);
        if (value && !allows(which, value))
            return ferry_argument_error(-EINVAL, NULL, "%s must be %s, not %" PRIu64, which->name,
                                        which->range, value);
    }
    return options->backend ? set(options, knobs, "backend", options->backend) : 0;
}

int ferry_options_resolve(const ferry_engine_options *given, ferry_engine_options *options)
{
    int rc = ferry_sized_import(options, sizeof *options, given, "ferry_engine_options");
    if (rc == 0)
        rc = check(options);
    if (rc < 0)
        return rc;

    if (!options->block_size)
        options->block_size = DEFAULT_BLOCK_SIZE;
    if (!options->staging_bytes)
        options->staging_bytes = DEFAULT_STAGING_BYTES;
    if (!options->queue_depth)
        options->queue_depth = DEFAULT_QUEUE_DEPTH;
    if (!options->single_submit)
        options->single_submit = FERRY_OFF;
    if (!options->overlap_events)
        options->overlap_events = FERRY_ON;
    uint64_t most_threads = options->staging_bytes / FERRY_UNIT;
    if (!options->threads)
        options->threads = (uint32_t)ferry_min(
            ferry_min(ferry_processor_count(), MOST_DEFAULT_THREADS), most_threads);
    if (options->threads > most_threads)
        return ferry_argument_error(-EINVAL, NULL,
                                    "staging_bytes is %" PRIu64 ", but %u threads need 4 KiB each",
                                    options->staging_bytes, options->threads);
    return 0;
}
