/* Decoding text, and undoing what editors do to a file of ASCII lines. */
#ifndef FERRY_BASE_PLAIN_TEXT_H
#define FERRY_BASE_PLAIN_TEXT_H

#include <stddef.h>

/*
 * Turn size bytes of UTF-8, UTF-16, UTF-32 or a code page into a string of printable ASCII and
 * '\n', in place. Every kind of blank becomes a space, and any other character '?'.
 * text needs room for size + 1 bytes. Returns 0 or -errno.
 */
int ferry_make_plain(char *text, size_t size);

/* The length of the UTF-8 character at text, or 0 if the bytes there are not one. */
size_t ferry_character_length(const char *text);

#endif
