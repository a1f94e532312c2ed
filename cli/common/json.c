#include "common/json.h"

#include <inttypes.h>
#include <math.h>

#include "base/utf8.h"
#include "checkpoint/quote.h"

/* JSON is read on terminals too, so it escapes all that those would act on. */
static void write_quoted(FILE *out, ferry_text text)
{
    fputc('"', out);
    for (const char *next = text.data; next < text.data + text.size;) {
        uint32_t code;
        size_t length = ferry_utf8_decode(next, &code);
        if (length == 0)
            fputs("\\ufffd", out);
        else if (code == '"' || code == '\\')
            fprintf(out, "\\%c", *next);
        else if (ferry_is_control(code))
            fprintf(out, "\\u%04x", code);
        else
            fwrite(next, 1, length, out);
        next += length ? length : 1;
    }
    fputc('"', out);
}

static void begin_line(const json_writer *json)
{
    fprintf(json->out, "\n%*s", 2 * json->depth, "");
}

static void begin_value(json_writer *json, const char *key)
{
    if (json->after_value)
        fputc(',', json->out);
    if (json->depth > 0)
        begin_line(json);
    if (key) {
        write_quoted(json->out, ferry_text_of(key));
        fputs(": ", json->out);
    }
    json->after_value = true;
}

static void begin_container(json_writer *json, const char *key, char bracket)
{
    begin_value(json, key);
    fputc(bracket, json->out);
    json->depth++;
    json->after_value = false;
}

static void end_container(json_writer *json, char bracket)
{
    json->depth--;
    if (json->after_value)
        begin_line(json);
    fputc(bracket, json->out);
    json->after_value = true;
    if (json->depth == 0)
        fputc('\n', json->out);
}

void json_begin_object(json_writer *json, const char *key)
{
    begin_container(json, key, '{');
}

void json_end_object(json_writer *json)
{
    end_container(json, '}');
}

void json_begin_array(json_writer *json, const char *key)
{
    begin_container(json, key, '[');
}

void json_end_array(json_writer *json)
{
    end_container(json, ']');
}

void json_string(json_writer *json, const char *key, const char *value)
{
    json_text(json, key, ferry_text_of(value));
}

void json_text(json_writer *json, const char *key, ferry_text value)
{
    begin_value(json, key);
    write_quoted(json->out, value);
}

void json_text_pair(json_writer *json, ferry_text key, ferry_text value)
{
    json_text(json, NULL, key);
    fputs(": ", json->out);
    write_quoted(json->out, value);
}

void json_integer(json_writer *json, const char *key, uint64_t value)
{
    begin_value(json, key);
    fprintf(json->out, "%" PRIu64, value);
}

void json_number(json_writer *json, const char *key, double value)
{
    begin_value(json, key);
    if (isfinite(value))
        fprintf(json->out, "%.6g", value);
    else
        fputs("null", json->out);
}

void json_bool(json_writer *json, const char *key, bool value)
{
    begin_value(json, key);
    fputs(value ? "true" : "false", json->out);
}

void json_null(json_writer *json, const char *key)
{
    begin_value(json, key);
    fputs("null", json->out);
}
