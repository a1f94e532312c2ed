#include "common/text.h"

#include <stdbool.h>

short_text text_of_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;

    short_text size;
    snprintf(size.text, sizeof size.text, "%.4g %s", amount, units[unit]);
    return size;
}

short_text text_of_seconds(double seconds)
{
    short_text duration;
    if (seconds < 1e-3)
        snprintf(duration.text, sizeof duration.text, "%.0f us", seconds * 1e6);
    else if (seconds < 1)
        snprintf(duration.text, sizeof duration.text, "%.1f ms", seconds * 1e3);
    else
        snprintf(duration.text, sizeof duration.text, "%.2f s", seconds);
    return duration;
}

size_t text_character_length(const char *text)
{
    static const uint32_t smallest_of_length[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xC0 || bytes[0] >= 0xF8)
        return 0;

    size_t length = 2 + (size_t)(bytes[0] >= 0xE0) + (size_t)(bytes[0] >= 0xF0);
    uint32_t code = bytes[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3FU);
    }
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest_of_length[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

static bool is_control(const unsigned char *bytes)
{
    return bytes[0] < 0x20 || bytes[0] == 0x7F || (bytes[0] == 0xC2 && bytes[1] < 0xA0);
}

void text_print_visibly(FILE *out, const char *text)
{
    while (*text) {
        size_t length = text_character_length(text);
        if (length == 0 || is_control((const unsigned char *)text)) {
            fprintf(out, "\\x%02x", (unsigned char)*text++);
        } else {
            fwrite(text, 1, length, out);
            text += length;
        }
    }
}
