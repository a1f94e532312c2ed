#include "checkpoint/quote.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/arithmetic.h"
#include "base/utf8.h"

enum { MOST_SHOWN = 300 };

static void advance(ferry_text *text, size_t size)
{
    text->data += size;
    text->size -= size;
}

ferry_short_text ferry_take_escaped(ferry_text *text)
{
    char bytes[5] = {0};
    memcpy(bytes, text->data, ferry_min(text->size, 4));
    uint32_t code;
    const size_t length = ferry_utf8_decode(bytes, &code);
    advance(text, length ? length : 1);

    ferry_short_text shown = {{0}};
    if (code == '\n' || code == '\r' || code == '\t')
        (void)snprintf(shown.text, sizeof shown.text, "\\%c",
                       code == '\n'   ? 'n'
                       : code == '\r' ? 'r'
                                      : 't');
    else if (!length || ferry_is_control(code))
        (void)snprintf(shown.text, sizeof shown.text, code < 0x100 ? "\\x%02x" : "\\u%04x", code);
    else
        memcpy(shown.text, bytes, length);
    return shown;
}

static void append(ferry_quoted *quoted, const char *more)
{
    const size_t used = strlen(quoted->text);
    (void)snprintf(quoted->text + used, sizeof quoted->text - used, "%s", more);
}

static bool has_room(const ferry_quoted *quoted)
{
    return strlen(quoted->text) < MOST_SHOWN;
}

static ferry_quoted quote(ferry_text text, bool is_bytes)
{
    ferry_quoted quoted = {{0}};
    append(&quoted, is_bytes ? "b'" : "'");
    while (text.size && has_room(&quoted)) {
        if (*text.data == '\\' || *text.data == '\'')
            append(&quoted, "\\");
        ferry_text next = {text.data, is_bytes ? 1 : text.size};
        append(&quoted, ferry_take_escaped(&next).text);
        advance(&text, (size_t)(next.data - text.data));
    }
    append(&quoted, text.size ? "...'" : "'");
    return quoted;
}

ferry_quoted ferry_quote(ferry_text text)
{
    return quote(text, false);
}

ferry_quoted ferry_quote_bytes(ferry_text bytes)
{
    return quote(bytes, true);
}

static bool respell(ferry_quoted *quoted, ferry_text *source)
{
    static const char *const spellings[][2] = {
        {"true", "True"}, {"false", "False"}, {"null", "None"}, {",", ", "}, {":", ": "},
        {" ", ""},        {"\n", ""},         {"\r", ""},       {"\t", ""}};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        const size_t size = strlen(spellings[i][0]);
        if (size <= source->size && memcmp(source->data, spellings[i][0], size) == 0) {
            append(quoted, spellings[i][1]);
            advance(source, size);
            return true;
        }
    }
    return false;
}

ferry_quoted ferry_quote_json(ferry_text source)
{
    ferry_quoted quoted = {{0}};
    bool is_in_string = false, is_escaped = false;
    while (source.size && has_room(&quoted)) {
        if (!is_in_string && respell(&quoted, &source))
            continue;
        const bool is_quote = *source.data == '"' && !is_escaped;
        is_escaped = *source.data == '\\' && !is_escaped;
        is_in_string ^= is_quote;
        const ferry_short_text next = ferry_take_escaped(&source);
        append(&quoted, is_quote ? "'" : next.text);
    }
    append(&quoted, source.size ? "..." : "");
    return quoted;
}

ferry_short_text ferry_commas(uint64_t number)
{
    char digits[24];
    const int count = snprintf(digits, sizeof digits, "%" PRIu64, number);
    ferry_short_text shown = {{0}};
    char *out = shown.text;
    for (int i = 0; i < count; i++) {
        if (i && (count - i) % 3 == 0)
            *out++ = ',';
        *out++ = digits[i];
    }
    return shown;
}
