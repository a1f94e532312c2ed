/*
 * Walking through JSON once, with no allocation. Strings are decoded where they lie.
 *
 * The first fault is kept, and ends the text: all later calls then find nothing. So a caller reads
 * on as if all were well, and looks at the fault before it trusts what it got.
 */
#ifndef FERRY_CHECKPOINT_JSON_H
#define FERRY_CHECKPOINT_JSON_H

#include "tensorferry.h"

typedef struct ferry_json {
    char *start, *next, *end;
    const char *fault;
    size_t fault_offset;
    size_t line; /* Of next, or else of the fault. */
} ferry_json;

/* text[size] must be NUL. */
ferry_json ferry_json_begin(char *text, size_t size);

/* The first byte of what comes next. */
char ferry_json_peek(ferry_json *json);

/*
 * Having peeked at an object or an array:
 *     for (bool more = ferry_json_enter(json, '}'); more; more = ferry_json_go_on(json, '}'))
 */
bool ferry_json_enter(ferry_json *json, char closer);
bool ferry_json_go_on(ferry_json *json, char closer);

/* A member's name and its colon. */
ferry_text ferry_json_key(ferry_json *json);

/* These take a value of one type. For any other they take nothing, and give false. */
bool ferry_json_string(ferry_json *json, ferry_text *value);
/* A whole number from 0 up. One past UINT64_MAX gives that. */
bool ferry_json_count(ferry_json *json, uint64_t *value);

/* Pass over a value of any type, and give its source. */
ferry_text ferry_json_skip(ferry_json *json);

/* Only blanks may follow. */
void ferry_json_finish(ferry_json *json);

#endif
