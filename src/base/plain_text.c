#include "base/plain_text.h"

/* A conda environment puts GNU libiconv's header first, which renames the C library's calls. */
#define libiconv iconv
#define libiconv_open iconv_open
#define libiconv_close iconv_close

#include <errno.h>
#include <iconv.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "base/utf8.h"

typedef struct encoding {
    const char *name;
    size_t unit_bytes;
} encoding;

/*
 * The first character is a byte order mark or ASCII, so its zeros give the encoding away.
 * These five are built into glibc. "UTF-16" needs a gconv module, which small images lack.
 */
static encoding encoding_of(const char *text, size_t size)
{
    if (size >= 4 && !text[2] && !text[3])
        return (encoding){"UCS-4LE", 4};
    if (size >= 4 && !text[0] && !text[1])
        return (encoding){"UCS-4BE", 4};
    if (size >= 2 && (!text[1] || memcmp(text, "\xFF\xFE", 2) == 0))
        return (encoding){"UCS-2LE", 2};
    if (size >= 2 && (!text[0] || memcmp(text, "\xFE\xFF", 2) == 0))
        return (encoding){"UCS-2BE", 2};
    return (encoding){"UTF-8", 1};
}

/* Returns false, having taken nothing, if the bytes are no character. */
static bool take_character(iconv_t decoder, char **text, size_t *left, wchar_t *code)
{
    char *into = (char *)code;
    size_t unfilled = sizeof *code;
    iconv(decoder, text, left, &into, &unfilled);
    return unfilled == 0;
}

int ferry_make_plain(char *text, size_t size)
{
    const encoding from = encoding_of(text, size);
    iconv_t decoder = iconv_open("WCHAR_T", from.name);
    if ((long)decoder == -1)
        return -errno;

    char *out = text;
    for (wchar_t code, before = 0; size; before = code) {
        if (!take_character(decoder, &text, &size, &code)) {
            /* Half of an emoji, or a code page's byte, which stands for itself. */
            const size_t skipped = size < from.unit_bytes ? 1 : from.unit_bytes;
            code = skipped == 1 ? (unsigned char)*text : L'?';
            text += skipped;
            size -= skipped;
        }
        /* A byte order mark, a zero-width space, DOS's end of file, and the LF of a CRLF. */
        if (code == 0xFEFF || code == 0x200B || code == 0x1A || (code == '\n' && before == '\r'))
            continue;
        if (code == '\r' || code == '\n')
            *out++ = '\n';
        else if (code == '\t' || code == 0xA0 || code == 0x202F) /* No-break spaces. */
            *out++ = ' ';
        else
            *out++ = (char)(code >= ' ' && code <= '~' ? code : '?');
    }
    *out = '\0';
    iconv_close(decoder);
    return 0;
}

static uint32_t unit_at(const char *text, size_t unit_bytes, bool is_big_endian)
{
    uint32_t unit = 0;
    for (size_t i = 0; i < unit_bytes; i++)
        unit = unit << 8 | (unsigned char)text[is_big_endian ? i : unit_bytes - 1 - i];
    return unit;
}

/* By hand, since UCS-2 has no surrogate pairs. */
char *ferry_copy_as_utf8(const char *text, size_t *size)
{
    const encoding from = encoding_of(text, *size);
    const size_t step = from.unit_bytes;
    const bool is_big_endian = strstr(from.name, "BE");
    char *copy = malloc(*size / 2 * 3 + 2), *out = copy;
    if (!copy)
        return NULL;
    const char *end = text + *size;
    for (; (size_t)(end - text) >= step; text += step) {
        uint32_t code = unit_at(text, step, is_big_endian);
        if (step == 2 && end - text >= 4 &&
            ferry_utf16_join(&code, unit_at(text + 2, step, is_big_endian)))
            text += step;
        out += ferry_utf8_encode(code, out);
    }
    if (text < end)
        *out++ = '\xFF';
    *out = '\0';
    *size = (size_t)(out - copy);
    return copy;
}

bool ferry_is_wide_text(const char *text, size_t size)
{
    return encoding_of(text, size).unit_bytes > 1;
}

size_t ferry_character_length(const char *text)
{
    uint32_t code;
    return ferry_utf8_decode(text, &code);
}
