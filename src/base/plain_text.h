/* Undoing what editors do to a file of ASCII lines. */
#ifndef FERRY_BASE_PLAIN_TEXT_H
#define FERRY_BASE_PLAIN_TEXT_H

#include <stddef.h>

/*
 * Turn size bytes of UTF-8, UTF-16 or a code page into a string of printable ASCII and '\n',
 * in place. Every kind of blank becomes a space, and any other character '?'.
 * text needs room for size + 1 bytes.
 */
void ferry_make_plain(char *text, size_t size);

#endif
