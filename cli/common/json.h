/* A streaming JSON writer. The key is NULL for the outermost value and inside arrays. */
#ifndef CLI_COMMON_JSON_H
#define CLI_COMMON_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include <tensorferry.h>

/** Set out and zero the rest. A failed write shows in ferror(out). */
typedef struct json_writer {
    FILE *out;
    int depth;
    bool after_value;
} json_writer;

void json_begin_object(json_writer *json, const char *key);
void json_end_object(json_writer *json);
void json_begin_array(json_writer *json, const char *key);
void json_end_array(json_writer *json);

/** Each byte that is not valid UTF-8 becomes U+FFFD, so strict parsers accept any path. */
void json_string(json_writer *json, const char *key, const char *value);
/** Likewise for text that may hold NULs, and is followed by one. */
void json_text(json_writer *json, const char *key, ferry_text value);
void json_text_pair(json_writer *json, ferry_text key, ferry_text value);
void json_integer(json_writer *json, const char *key, uint64_t value);
/** JSON has no infinity or NaN: they become null. */
void json_number(json_writer *json, const char *key, double value);
void json_bool(json_writer *json, const char *key, bool value);
void json_null(json_writer *json, const char *key);

#endif
