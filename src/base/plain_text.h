/* Decoding text, and undoing what editors do to a file of ASCII lines. */
#ifndef FERRY_BASE_PLAIN_TEXT_H
#define FERRY_BASE_PLAIN_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/*
 * Turn size bytes of UTF-8, UTF-16, UTF-32 or a code page into a string of printable ASCII and
 * '\n', in place. Every kind of blank becomes a space, and any other character '?'.
 * text needs room for size + 1 bytes. Returns 0 or -errno.
 */
int ferry_make_plain(char *text, size_t size);

/* Whether text that starts with ASCII, or a byte order mark, is UTF-16 or UTF-32. */
bool ferry_is_wide_text(const char *text, size_t size);

/*
 * A terminated copy of such wide text, or NULL if memory is short. What is invalid stays invalid.
 * size is updated. Release with free().
 */
char *ferry_copy_as_utf8(const char *text, size_t *size);

/* The length of the UTF-8 character at text, or 0 if the bytes there are not one. */
size_t ferry_character_length(const char *text);

#endif
