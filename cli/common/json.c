#include "common/json.h"

#include <inttypes.h>
#include <math.h>

#include "base/plain_text.h"

static void write_quoted(FILE *out, const char *text)
{
    fputc('"', out);
    while (*text) {
        unsigned char byte = (unsigned char)*text;
        size_t length = ferry_character_length(text);
        if (length == 0)
            fputs("\\ufffd", out);
        else if (byte == '"' || byte == '\\')
            fprintf(out, "\\%c", byte);
        else if (byte < 0x20 || byte == 0x7F)
            fprintf(out, "\\u%04x", byte);
        else
            fwrite(text, 1, length, out);
        text += length ? length : 1;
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
        write_quoted(json->out, key);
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
    begin_value(json, key);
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
