/* Single characters of UTF-8. */
#ifndef FERRY_BASE_UTF8_H
#define FERRY_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The character's length, or 0 if the bytes are not one. It reads nothing past a NUL. */
size_t ferry_utf8_decode(const char *text, uint32_t *code);

/* Writes up to 4 bytes, and returns how many. What is no character becomes one invalid byte. */
size_t ferry_utf8_encode(uint32_t code, char *out);

/* If code and next are a surrogate pair, make code their character. */
bool ferry_utf16_join(uint32_t *code, uint32_t next);

/* Whether a terminal would act on it, or hide it, rather than show it. */
bool ferry_is_control(uint32_t code);

#endif
