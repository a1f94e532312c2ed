#include "base/plain_text.h"

#include <stdbool.h>

enum {
    BYTE_ORDER_MARK = 0xFEFF,
    ZERO_WIDTH_SPACE = 0x200B,
    NO_BREAK_SPACE = 0xA0,
    NARROW_NO_BREAK_SPACE = 0x202F,
    DOS_END_OF_FILE = 0x1A
};

typedef enum { BYTES, UTF16_LITTLE, UTF16_BIG } encoding;

/* Without a byte order mark, UTF-16 shows in the zero half of its first character. */
static encoding encoding_of(const unsigned char *bytes, size_t size)
{
    if (size < 2)
        return BYTES;
    if ((bytes[0] == 0xFF && bytes[1] == 0xFE) || (bytes[0] && !bytes[1]))
        return UTF16_LITTLE;
    if ((bytes[0] == 0xFE && bytes[1] == 0xFF) || (!bytes[0] && bytes[1]))
        return UTF16_BIG;
    return BYTES;
}

static bool continues(unsigned char byte)
{
    return (byte & 0xC0) == 0x80;
}

/* Returns the character's length. A byte that starts no UTF-8 character stands for itself. */
static size_t decode(encoding kind, const unsigned char *bytes, size_t left, unsigned *code)
{
    if (kind != BYTES && left >= 2) {
        *code = kind == UTF16_LITTLE ? bytes[0] | bytes[1] << 8 : bytes[0] << 8 | bytes[1];
        return 2;
    }
    if (left >= 2 && bytes[0] >= 0xC2 && bytes[0] < 0xE0 && continues(bytes[1])) {
        *code = (bytes[0] & 0x1FU) << 6 | (bytes[1] & 0x3FU);
        return 2;
    }
    if (left >= 3 && (bytes[0] & 0xF0) == 0xE0 && continues(bytes[1]) && continues(bytes[2])) {
        *code = (bytes[0] & 0x0FU) << 12 | (bytes[1] & 0x3FU) << 6 | (bytes[2] & 0x3FU);
        return 3;
    }
    *code = bytes[0];
    return 1;
}

void ferry_make_plain(char *text, size_t size)
{
    const unsigned char *bytes = (const unsigned char *)text;
    const encoding kind = encoding_of(bytes, size);
    char *out = text;
    bool after_return = false;
    for (size_t place = 0; place < size;) {
        unsigned code;
        place += decode(kind, bytes + place, size - place, &code);
        bool is_invisible = code == BYTE_ORDER_MARK || code == ZERO_WIDTH_SPACE ||
                            code == DOS_END_OF_FILE || (code == '\n' && after_return);
        after_return = code == '\r';
        if (is_invisible)
            continue;
        if (code == '\r' || code == '\n')
            *out++ = '\n';
        else if (code == '\t' || code == NO_BREAK_SPACE || code == NARROW_NO_BREAK_SPACE)
            *out++ = ' ';
        else
            *out++ = (char)(code >= ' ' && code <= '~' ? code : '?');
    }
    *out = '\0';
}
