#include "checkpoint/json.h"

#include <string.h>

#include "base/utf8.h"

enum { MOST_DEPTH = 1000, MOST_DIGITS = 4300 };

ferry_json ferry_json_begin(char *text, size_t size)
{
    return (ferry_json){.start = text, .next = text, .end = text + size, .line = 1};
}

static bool fail(ferry_json *json, const char *where, const char *fault)
{
    if (!json->fault) {
        json->fault = fault;
        json->fault_offset = (size_t)(where - json->start);
    }
    json->next = json->end;
    return false;
}

static inline char peek(ferry_json *json)
{
    char *next = json->next;
    while (*next == ' ' || *next == '\n' || *next == '\r' || *next == '\t')
        json->line += *next++ == '\n';
    json->next = next;
    return *next;
}

static inline bool take(ferry_json *json, char punctuation)
{
    if (peek(json) != punctuation)
        return false;
    json->next++;
    return true;
}

char ferry_json_peek(ferry_json *json)
{
    return peek(json);
}

bool ferry_json_enter(ferry_json *json, char closer)
{
    json->next++;
    return !take(json, closer);
}

static inline bool go_on(ferry_json *json, char closer)
{
    if (take(json, ','))
        return true;
    return !take(json, closer) && fail(json, json->next, "Expecting ',' delimiter");
}

bool ferry_json_go_on(ferry_json *json, char closer)
{
    return go_on(json, closer);
}

static bool is_digit(char byte)
{
    return byte >= '0' && byte <= '9';
}

/* Of a \uXXXX. */
static bool read_unit(const char *text, uint32_t *unit)
{
    if (text[0] != '\\' || text[1] != 'u')
        return false;
    *unit = 0;
    for (const char *digit = text + 2; digit < text + 6; digit++) {
        const int lower = *digit | 0x20;
        if (!is_digit(*digit) && (lower < 'a' || lower > 'f'))
            return false;
        *unit = *unit << 4 | (uint32_t)(is_digit(*digit) ? *digit - '0' : lower - 'a' + 10);
    }
    return true;
}

/* The escape's length, or 0 if it is none. */
static size_t read_escape(const char *text, uint32_t *code)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t second;
    if (read_unit(text, code))
        return read_unit(text + 6, &second) && ferry_utf16_join(code, second) ? 12 : 6;
    const char *letter = memchr(letters, text[1], sizeof letters - 1);
    if (letter)
        *code = (unsigned char)meanings[letter - letters];
    return letter ? 2 : 0;
}

/* At the opening quote. With no value to give, the text is left as it is. */
static bool read_string(ferry_json *json, ferry_text *value)
{
    char *const first = json->next + 1;
    char *in = first, *out = first;
    while (*in != '"') {
        uint32_t code = (unsigned char)*in;
        if (code < 0x20)
            return fail(json, in,
                        in == json->end ? "Unterminated string" : "Invalid control character");
        if (code < 0x80 && code != '\\') {
            if (out != in && value)
                *out = *in;
            in++;
            out++;
            continue;
        }
        const size_t length = code == '\\' ? read_escape(in, &code) : ferry_utf8_decode(in, &code);
        if (!length)
            return fail(json, in, *in == '\\' ? "Invalid \\escape" : "'utf-8' is not its encoding");
        if (value && code >= 0xD800 && code <= 0xDFFF)
            return fail(json, in, "Unpaired surrogate");
        if (value)
            out += ferry_utf8_encode(code, out);
        in += length;
    }
    json->next = in + 1;
    if (value) {
        *out = '\0';
        *value = (ferry_text){first, (size_t)(out - first)};
    }
    return true;
}

static void read_key(ferry_json *json, ferry_text *key)
{
    if (peek(json) != '"')
        fail(json, json->next, "Expecting property name enclosed in double quotes");
    else if (read_string(json, key) && !take(json, ':'))
        fail(json, json->next, "Expecting ':' delimiter");
}

ferry_text ferry_json_key(ferry_json *json)
{
    ferry_text key = {"", 0};
    read_key(json, &key);
    return key;
}

bool ferry_json_string(ferry_json *json, ferry_text *value)
{
    return peek(json) == '"' && read_string(json, value);
}

bool ferry_json_count(ferry_json *json, uint64_t *value)
{
    if (!is_digit(peek(json)))
        return false;
    char *in = json->next;
    uint64_t count = (uint64_t)(*in++ - '0');
    for (; count && is_digit(*in) && in - json->next < MOST_DIGITS; in++)
        if (__builtin_mul_overflow(count, 10, &count) ||
            __builtin_add_overflow(count, *in - '0', &count))
            count = UINT64_MAX;
    if (is_digit(*in) || *in == '.' || *in == 'e' || *in == 'E')
        return false;
    json->next = in;
    *value = count;
    return true;
}

static char *after_digits(char *text)
{
    while (is_digit(*text))
        text++;
    return text;
}

static void skip_number(ferry_json *json, char *digits)
{
    char *in = *digits == '0' ? digits + 1 : after_digits(digits);
    if (in - digits > MOST_DIGITS) {
        fail(json, digits, "Exceeds the limit of 4300 digits");
        return;
    }
    if (*in == '.' && is_digit(in[1]))
        in = after_digits(in + 1);
    if (*in == 'e' || *in == 'E') {
        char *exponent = in + 1 + (in[1] == '+' || in[1] == '-');
        in = is_digit(*exponent) ? after_digits(exponent) : in;
    }
    json->next = in;
}

static void skip_scalar(ferry_json *json)
{
    /* The last three are not JSON, but Python writes them into the metadata of an index. */
    static const char *const words[] = {"null", "true", "false", "NaN", "Infinity", "-Infinity"};
    char *in = json->next;
    if (*in == '"') {
        read_string(json, NULL);
        return;
    }
    if (is_digit(in[*in == '-'])) {
        skip_number(json, in + (*in == '-'));
        return;
    }
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (*in == *words[i] && strncmp(in, words[i], strlen(words[i])) == 0) {
            json->next += strlen(words[i]);
            return;
        }
    }
    fail(json, in, "Expecting value");
}

ferry_text ferry_json_skip(ferry_json *json)
{
    char closers[MOST_DEPTH];
    size_t depth = 0;
    peek(json);
    const char *first = json->next;
    do {
        if (depth && closers[depth - 1] == '}')
            read_key(json, NULL);
        const char opener = peek(json);
        if (opener != '[' && opener != '{') {
            skip_scalar(json);
        } else if (depth == MOST_DEPTH) {
            fail(json, json->next, "maximum recursion depth exceeded");
        } else {
            const char closer = opener == '[' ? ']' : '}';
            json->next++;
            if (!take(json, closer)) {
                closers[depth++] = closer;
                continue;
            }
        }
        while (depth && !go_on(json, closers[depth - 1]))
            depth--;
    } while (depth);
    return (ferry_text){first, json->fault ? 0 : (size_t)(json->next - first)};
}

void ferry_json_finish(ferry_json *json)
{
    peek(json);
    if (json->next != json->end)
        fail(json, json->next, "Extra data");
}
