#include "doctor/findings.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <tensorferry.h>

#include "common/json.h"
#include "common/text.h"

enum { SEVERITY_WIDTH = 8, TITLE_WIDTH = 15, LINE_WIDTH = 100 };

static const char *const severity_names[] = {"ok", "note", "warning", "failed"};

finding *findings_add(findings *all, const char *key, const char *title)
{
    assert(all->count < MOST_FINDINGS);
    finding *found = &all->items[all->count++];
    found->key = key;
    found->title = title;
    return found;
}

void finding_say(finding *found, const char *format, ...)
{
    size_t used = strlen(found->summary);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(found->summary + used, sizeof found->summary - used, format, arguments);
    va_end(arguments);
}

finding *finding_judge(finding *found, severity level, const char *remedy)
{
    if (level > found->severity) {
        found->severity = level;
        found->remedy = remedy;
    }
    return found;
}

static fact *add_fact(finding *found, const char *key)
{
    assert(found->fact_count < MOST_FACTS);
    fact *added = &found->facts[found->fact_count++];
    added->key = key;
    return added;
}

void finding_number(finding *found, const char *key, uint64_t value)
{
    fact *added = add_fact(found, key);
    added->type = value == UINT64_MAX ? FACT_NULL : FACT_NUMBER;
    added->number = value;
}

void finding_text(finding *found, const char *key, const char *value)
{
    fact *added = add_fact(found, key);
    added->type = *value ? FACT_TEXT : FACT_NULL;
    snprintf(added->text, sizeof added->text, "%s", value);
}

void finding_bool(finding *found, const char *key, bool value)
{
    fact *added = add_fact(found, key);
    added->type = FACT_BOOL;
    added->number = value;
}

const finding *findings_first_failure(const findings *all)
{
    for (const finding *each = all->items; each < all->items + all->count; each++)
        if (each->severity == SEVERITY_FAILED)
            return each;
    return NULL;
}

static void print_remedy(const char *remedy)
{
    const int indent = SEVERITY_WIDTH + TITLE_WIDTH;
    const size_t width = LINE_WIDTH - indent - strlen("-> ");
    for (const char *lead = "->"; *remedy; lead = "  ") {
        size_t length = strlen(remedy);
        const char *last_space = length > width ? memrchr(remedy, ' ', width + 1) : NULL;
        if (last_space)
            length = (size_t)(last_space - remedy);
        printf("%*s%s %.*s\n", indent, "", lead, (int)length, remedy);
        remedy += length + (last_space != NULL);
    }
}

void findings_print_table(const findings *all)
{
    unsigned warnings = 0;
    for (const finding *each = all->items; each < all->items + all->count; each++) {
        printf("%-*s%-*s", SEVERITY_WIDTH, severity_names[each->severity], TITLE_WIDTH,
               each->title);
        text_print_visibly(stdout, each->summary);
        putchar('\n');
        if (each->remedy)
            print_remedy(each->remedy);
        warnings += each->severity == SEVERITY_WARNING;
    }
    if (findings_first_failure(all))
        return;
    printf("\ntensorferry %s works here", ferry_version());
    if (warnings)
        printf(", with %u %s", warnings, warnings == 1 ? "warning" : "warnings");
    puts(". 'tensorferry bench DIR' measures how fast.");
}

static void write_fact(json_writer *json, const fact *known)
{
    if (known->type == FACT_NUMBER)
        json_integer(json, known->key, known->number);
    else if (known->type == FACT_TEXT)
        json_string(json, known->key, known->text);
    else if (known->type == FACT_BOOL)
        json_bool(json, known->key, known->number);
    else
        json_null(json, known->key);
}

void findings_print_json(const findings *all)
{
    json_writer json = {.out = stdout};
    json_begin_object(&json, NULL);
    json_bool(&json, "works", !findings_first_failure(all));
    json_string(&json, "directory", all->directory);
    json_begin_object(&json, "checks");
    for (const finding *each = all->items; each < all->items + all->count; each++) {
        json_begin_object(&json, each->key);
        json_string(&json, "status", severity_names[each->severity]);
        json_string(&json, "summary", each->summary);
        if (each->remedy)
            json_string(&json, "remedy", each->remedy);
        else
            json_null(&json, "remedy");
        for (size_t i = 0; i < each->fact_count; i++)
            write_fact(&json, &each->facts[i]);
        json_end_object(&json);
    }
    json_end_object(&json);
    json_string(&json, "version", ferry_version());
    json_end_object(&json);
}
