#include "tune/sweep_config.h"

#include <errno.h>
#include <string.h>

#include "base/plain_text.h"
#include "common/complain.h"

enum { MOST_BYTES = 64 * 1024 };

typedef struct parser {
    const char *path;
    const char *next;
    unsigned line;
    char word[64];
} parser;

static void skip_blanks(parser *self)
{
    for (; *self->next && strchr(" \n", *self->next); self->next++)
        self->line += *self->next == '\n';
}

static bool take(parser *self, char punctuation)
{
    skip_blanks(self);
    bool is_there = *self->next == punctuation;
    self->next += is_there;
    return is_there;
}

/* A number, true, false or a string. No name or value here needs an escape. */
static bool take_word(parser *self)
{
    bool quoted = take(self, '"');
    size_t length = strcspn(self->next, quoted ? "\"\n" : " \n,:[]{}\"");
    if (!length || length >= sizeof self->word)
        return false;
    snprintf(self->word, sizeof self->word, "%.*s", (int)length, self->next);
    self->next += length;
    return !quoted || take(self, '"');
}

static int refuse(const parser *self, const char *problem, const char *detail)
{
    return complain(STATUS_USAGE, "%s: line %u: %s%s", self->path, self->line, problem, detail);
}

static int read_values(parser *self, knob which, bool is_opposite, axis *along)
{
    if (!take(self, ':') || !take(self, '['))
        return refuse(self, "expected ':' and a list in [ ]", "");
    do {
        ferry_engine_options options = {.struct_size = sizeof options};
        if (!take_word(self))
            return refuse(self, "expected a value", "");
        if (ferry_engine_options_set(&options, knob_name(which), self->word) < 0)
            return refuse(self, ferry_last_error()->reason, "");
        uint32_t value = setting_of(&options).value[which];
        if (!value)
            return refuse(self, "auto is not a value to try", "");
        if (!axis_add(along, is_opposite ? FERRY_ON + FERRY_OFF - value : value))
            return refuse(self, "a list may hold at most 16 values", "");
    } while (take(self, ','));
    return take(self, ']') ? STATUS_OK : refuse(self, "expected ',' or ']'", "");
}

static int read_member(parser *self, grid *space)
{
    if (!take_word(self))
        return refuse(self, "expected a name", "");
    if (strcmp(self->word, "io_parallel") == 0)
        return read_values(self, KNOB_THREADS, false, &space->axes[KNOB_THREADS]);
    if (strcmp(self->word, "sequential_requests") == 0)
        return read_values(self, KNOB_OVERLAP_EVENTS, true, &space->axes[KNOB_OVERLAP_EVENTS]);
    for (knob which = 0; which < KNOB_COUNT; which++)
        if (strcmp(self->word, knob_name(which)) == 0)
            return read_values(self, which, false, &space->axes[which]);
    return refuse(self, "tune has no knob called ", self->word);
}

static int read_object(parser *self, grid *space)
{
    if (!take(self, '{'))
        return refuse(self, "expected a JSON object", "");
    if (!take(self, '}')) {
        do {
            int status = read_member(self, space);
            if (status != STATUS_OK)
                return status;
        } while (take(self, ','));
        if (!take(self, '}'))
            return refuse(self, "expected ',' or '}'", "");
    }
    skip_blanks(self);
    return *self->next ? refuse(self, "expected the end of the file", "") : STATUS_OK;
}

int sweep_config_read(const char *path, grid *space)
{
    static char text[MOST_BYTES + 1];
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(text, 1, sizeof text, file) : 0;
    int error = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    const bool fits = size <= MOST_BYTES;
    while (size && !text[size - 1]) /* Zeros that pad the file are not part of the JSON. */
        size--;
    if (!error && fits)
        error = -ferry_make_plain(text, size);
    if (error || !fits)
        return complain(STATUS_USAGE, "cannot read '%s': %s", path,
                        error ? strerror(error) : "it is larger than 64 KiB");
    return read_object(&(parser){.path = path, .next = text, .line = 1}, space);
}
