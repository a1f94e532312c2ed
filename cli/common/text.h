/* Showing sizes, durations and arbitrary bytes to people. */
#ifndef CLI_COMMON_TEXT_H
#define CLI_COMMON_TEXT_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/** Returned by value, so that several can be the arguments of one printf. */
typedef struct short_text {
    char text[32];
} short_text;

short_text text_of_size(uint64_t bytes);
short_text text_of_seconds(double seconds);

/** Print text with control characters and invalid UTF-8 as \xNN. */
void text_print_visibly(FILE *out, const char *text);

#endif
