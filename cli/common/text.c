#include "common/text.h"

#include <stdbool.h>

#include "base/plain_text.h"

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

static bool is_control(const unsigned char *bytes)
{
    return bytes[0] < 0x20 || bytes[0] == 0x7F || (bytes[0] == 0xC2 && bytes[1] < 0xA0);
}

void text_print_visibly(FILE *out, const char *text)
{
    while (*text) {
        size_t length = ferry_character_length(text);
        if (length == 0 || is_control((const unsigned char *)text)) {
            fprintf(out, "\\x%02x", (unsigned char)*text++);
        } else {
            fwrite(text, 1, length, out);
            text += length;
        }
    }
}
