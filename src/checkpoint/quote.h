/* Putting text and numbers from a file into a message. */
#ifndef FERRY_CHECKPOINT_QUOTE_H
#define FERRY_CHECKPOINT_QUOTE_H

#include <string.h>

#include "tensorferry.h"

/* These are returned by value, so that several can be the arguments of one printf. */
typedef struct ferry_quoted {
    char text[320];
} ferry_quoted;

typedef struct ferry_short_text {
    char text[32];
} ferry_short_text;

static inline ferry_text ferry_text_of(const char *string)
{
    return (ferry_text){string, strlen(string)};
}

static inline bool ferry_text_equals(ferry_text a, ferry_text b)
{
    return a.size == b.size && (!a.size || memcmp(a.data, b.data, a.size) == 0);
}

/* In quotes, on one line, as Python would show it. Long text is cut short. */
ferry_quoted ferry_quote(ferry_text text);

/* Likewise for bytes, and for the source of a valid JSON value. */
ferry_quoted ferry_quote_bytes(ferry_text bytes);
ferry_quoted ferry_quote_json(ferry_text source);

/* Take a character from text, which is not empty, and give it or, if it is unsafe, its escape. */
ferry_short_text ferry_take_escaped(ferry_text *text);

/* With commas between the thousands. */
ferry_short_text ferry_commas(uint64_t number);

#endif
