#include "base/utf8.h"

static bool is_character(uint32_t code)
{
    return code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
}

static size_t length_of(uint32_t code)
{
    return 1U + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
}

size_t ferry_utf8_decode(const char *text, uint32_t *code)
{
    const unsigned char *bytes = (const unsigned char *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xC0 || bytes[0] >= 0xF8)
        return 0;
    const size_t length = 2U + (bytes[0] >= 0xE0) + (bytes[0] >= 0xF0);
    uint32_t value = bytes[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    if (!is_character(value) || length_of(value) != length)
        return 0;
    *code = value;
    return length;
}

size_t ferry_utf8_encode(uint32_t code, char *out)
{
    if (code < 0x80 || !is_character(code)) {
        *out = (char)(code < 0x80 ? code : 0xFF);
        return 1;
    }
    const size_t length = length_of(code);
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(0xF00U >> length | code);
    return length;
}

bool ferry_utf16_join(uint32_t *code, uint32_t next)
{
    if (*code >> 10 != 0xD800 >> 10 || next >> 10 != 0xDC00 >> 10)
        return false;
    *code = 0x10000 + ((*code & 0x3FF) << 10 | (next & 0x3FF));
    return true;
}

bool ferry_is_control(uint32_t code)
{
    /* After C0 and C1: zero widths, line separators, and changes of writing direction. */
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || code == 0x061C ||
           (code >= 0x200B && code <= 0x200F) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2060 && code <= 0x206F) || code == 0xFEFF;
}
