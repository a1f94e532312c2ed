#include "common/flags.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <tensorferry.h>

#include "common/complain.h"
#include "common/near_miss.h"
#include "common/text.h"

enum { HELP_COLUMN = 26, NEGATION_LENGTH = sizeof "no-" - 1 };

static char expectation[96];

static bool is_one_of(const char *text, const char *const *words)
{
    for (; *words; words++)
        if (strcasecmp(text, *words) == 0)
            return true;
    return false;
}

const char *flag_set_bool(const flag *self, void *field, const char *text)
{
    (void)self;
    bool on = is_one_of(text, (const char *[]){"on", "true", "yes", "1", NULL});
    if (!on && !is_one_of(text, (const char *[]){"off", "false", "no", "0", NULL}))
        return "expected on or off";
    *(bool *)field = on;
    return NULL;
}

const char *flag_set_count(const flag *self, void *field, const char *text)
{
    bool only_digits = text[strspn(text, "0123456789")] == '\0';
    uint64_t count = only_digits ? strtoull(text, NULL, 10) : 0;
    if (count < 1 || count > self->most) {
        snprintf(expectation, sizeof expectation, "expected a whole number from 1 to %" PRIu64,
                 self->most);
        return expectation;
    }
    *(unsigned *)field = (unsigned)count;
    return NULL;
}

const char *flag_set_size(const flag *self, void *field, const char *text)
{
    uint64_t bytes = 0;
    if (ferry_parse_size(text, &bytes) < 0 || bytes < 1 || bytes > self->most) {
        snprintf(expectation, sizeof expectation,
                 "expected a size from 1 B to %s, such as 256M or 0.25G",
                 text_of_size(self->most).text);
        return expectation;
    }
    *(uint64_t *)field = bytes;
    return NULL;
}

const char *flag_set_text(const flag *self, void *field, const char *text)
{
    (void)self;
    *(const char **)field = text;
    return *text ? NULL : "it is empty";
}

const flag json_flags[] = {
    {"json", NULL, "print JSON rather than a table", .set = flag_set_bool},
    {0},
};

static void print_help(const command_syntax *syntax)
{
    printf("Usage: tensorferry %s %s [FLAG...]\n\n%s", syntax->name, syntax->operands,
           syntax->description);
    bool has_size = false, has_switch = false;
    for (const flag_group *group = syntax->groups; group->title; group++) {
        if (*group->title)
            printf("\n%s:\n", group->title);
        for (const flag *row = group->flags; row->name; row++) {
            int width = printf("  --%s %s", row->name, row->placeholder ? row->placeholder : "");
            if (width >= HELP_COLUMN) {
                putchar('\n');
                width = 0;
            }
            printf("%*s%s\n", HELP_COLUMN - width, "", row->help);
            has_size |= row->placeholder && strstr(row->placeholder, "SIZE");
            has_switch |= !row->placeholder;
        }
    }
    if (has_size || has_switch)
        putchar('\n');
    if (has_size)
        puts("A SIZE is bytes, or a number with K, M, G or T (powers of 1024): 256M, 0.25G.");
    if (has_switch)
        puts("Turn a switch off with --no-NAME or --NAME=off.");
}

/* One argument that starts with a dash, and the flag that it names. */
typedef struct typed_flag {
    const char *argument;
    int length;       /* Of the argument, up to any '='. */
    const char *name; /* After the dashes. */
    size_t name_length;
    const flag *row;
    void *target;
    bool negated;
} typed_flag;

static bool spells(const char *typed, size_t length, const char *name)
{
    if (strlen(name) != length)
        return false;
    for (size_t i = 0; i < length; i++)
        if ((typed[i] == '_' ? '-' : typed[i]) != name[i])
            return false;
    return true;
}

static bool starts_with_no(const typed_flag *typed)
{
    return typed->name_length > NEGATION_LENGTH && spells(typed->name, NEGATION_LENGTH, "no-");
}

static typed_flag look_up(const command_syntax *syntax, const char *argument)
{
    size_t dashes = strspn(argument, "-");
    typed_flag typed = {.argument = argument, .name = argument + dashes};
    typed.name_length = strcspn(typed.name, "=");
    typed.length = (int)(dashes + typed.name_length);
    if (dashes != 2)
        return typed;

    for (const flag_group *group = syntax->groups; group->title; group++) {
        for (const flag *row = group->flags; row->name; row++) {
            typed.negated = !row->placeholder && starts_with_no(&typed) &&
                            !spells(typed.name, typed.name_length, row->name);
            size_t skip = typed.negated ? NEGATION_LENGTH : 0;
            if (spells(typed.name + skip, typed.name_length - skip, row->name)) {
                typed.row = row;
                typed.target = group->target;
                return typed;
            }
        }
    }
    return typed;
}

static int refuse_unknown(const command_syntax *syntax, const typed_flag *typed)
{
    size_t skip = starts_with_no(typed) ? NEGATION_LENGTH : 0;
    near_miss search = {.typed = typed->name + skip, .length = typed->name_length - skip};
    for (const flag_group *group = syntax->groups; group->title; group++)
        for (const flag *row = group->flags; row->name; row++)
            if (!skip || !row->placeholder)
                near_miss_offer(&search, row->name);

    if (search.best)
        return complain(STATUS_USAGE, "unknown flag %.*s; did you mean --%s%s?", typed->length,
                        typed->argument, skip ? "no-" : "", search.best);
    return complain(STATUS_USAGE, "unknown flag %.*s; see 'tensorferry %s --help'", typed->length,
                    typed->argument, syntax->name);
}

/* A switch takes the next argument only if that is a word: 0 and 1 are likely paths. */
static bool takes_as_value(const typed_flag *typed, const char *next)
{
    static const char *const words[] = {"on", "off", "auto", "true", "false", "yes", "no", NULL};
    if (typed->row->placeholder)
        return strncmp(next, "--", 2) != 0;
    return !typed->negated && is_one_of(next, words);
}

static bool continues_list(const flag *row, const char *next)
{
    return row->placeholder && strstr(row->placeholder, "...") && next[0] != '-';
}

static int apply(const typed_flag *typed, const char *value)
{
    const flag *row = typed->row;
    if (!value && row->placeholder)
        return complain(STATUS_USAGE, "%s needs a value: --%s %s", typed->argument, row->name,
                        row->placeholder);
    if (value && typed->negated)
        return complain(STATUS_USAGE, "%.*s takes no value", typed->length, typed->argument);
    if (!value)
        value = typed->negated ? "off" : "on";

    const char *problem = row->set(row, (char *)typed->target + row->offset, value);
    if (problem)
        return complain(STATUS_USAGE, "bad value '%s' for %.*s: %s", value, typed->length,
                        typed->argument, problem);
    return STATUS_OK;
}

int flags_parse(const command_syntax *syntax, int argc, char **argv, command_line *line)
{
    *line = (command_line){.operands = argv};
    bool flags_ended = false;
    for (int i = 0; i < argc; i++) {
        char *argument = argv[i];
        if (flags_ended || argument[0] != '-' || argument[1] == '\0') {
            line->operands[line->operand_count++] = argument;
        } else if (strcmp(argument, "--") == 0) {
            flags_ended = true;
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            print_help(syntax);
            line->helped = true;
            return STATUS_OK;
        } else {
            typed_flag typed = look_up(syntax, argument);
            if (!typed.row)
                return refuse_unknown(syntax, &typed);

            const char *value = NULL;
            if (argument[typed.length] == '=')
                value = argument + typed.length + 1;
            else if (i + 1 < argc && takes_as_value(&typed, argv[i + 1]))
                value = argv[++i];
            int status = apply(&typed, value);
            while (status == STATUS_OK && i + 1 < argc && continues_list(typed.row, argv[i + 1]))
                status = apply(&typed, argv[++i]);
            if (status != STATUS_OK)
                return status;
        }
    }
    return STATUS_OK;
}
