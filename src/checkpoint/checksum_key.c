#include "checkpoint/checksum_key.h"

#include <string.h>

#include "base/error.h"
#include "checkpoint/format.h"

enum {
    VERSION_AT = sizeof FERRY_BEFORE_VERSION - 1,
    GUARDED_FROM = FERRY_OPENING_BYTES + FERRY_CHECKSUM_DIGITS,
    /* In the value, after the header's own checksum: ":1:", and then the tensors'. */
    FLAG_AT = GUARDED_FROM - VERSION_AT + 1,
    DIGITS_AT = FLAG_AT + 2
};

static bool is_hex(const char *text, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if ((text[i] < '0' || text[i] > '9') && (text[i] < 'a' || text[i] > 'f'))
            return false;
    return true;
}

static uint32_t checksum_at(const char *digits)
{
    uint32_t value = 0;
    for (size_t i = 0; i < FERRY_CHECKSUM_DIGITS; i++)
        value = value << 4 | (uint32_t)(digits[i] <= '9' ? digits[i] - '0' : digits[i] - 'a' + 10);
    return value;
}

/* Whether the header matches its checksum, once its last bytes are taken to be the padding. */
static bool matches_if_padded(ferry_text header, const char *padding)
{
    const char *digits = header.data + FERRY_OPENING_BYTES;
    if (!is_hex(digits, FERRY_CHECKSUM_DIGITS))
        return false;
    const uint32_t crc = ferry_crc32(0, header.data + GUARDED_FROM,
                                     header.size - GUARDED_FROM - FERRY_LEAST_PADDING);
    return ferry_crc32(crc, padding, FERRY_LEAST_PADDING) == checksum_at(digits);
}

int ferry_checksum_key_check_header(ferry_text header, const char *path)
{
    if (header.size < GUARDED_FROM + FERRY_LEAST_PADDING)
        return 0;
    char padding[FERRY_LEAST_PADDING];
    memset(padding, ' ', sizeof padding);
    const ferry_opening opening = ferry_checksum_opening(header.size);
    const bool opens_as_ours = memcmp(header.data, opening.text, FERRY_OPENING_BYTES) == 0;
    const bool ends_as_ours =
        memcmp(header.data + header.size - sizeof padding, padding, sizeof padding) == 0;
    const bool matches = matches_if_padded(header, padding);
    if (opens_as_ours && ends_as_ours && matches)
        return 1;

    /* Only we make a checksum that matches, so then the marks that say so have been damaged. */
    const char version = header.data[VERSION_AT];
    const bool is_later =
        memcmp(header.data, opening.text, VERSION_AT) == 0 && version > '1' && version <= '9';
    if (matches && !opens_as_ours && !is_later)
        return ferry_checksum_error(path, FERRY_NO_OFFSET,
                                    "the header is damaged: its checksum key, " FERRY_CHECKSUM_KEY
                                    ", has been changed");
    if (opens_as_ours && (matches || ends_as_ours))
        return ferry_checksum_error(path, FERRY_NO_OFFSET,
                                    "the header is damaged: it does not match its checksum");
    return 0;
}

int ferry_checksum_key_parse(ferry_text value, size_t tensors, const char *path,
                             ferry_checksum_key *key)
{
    const size_t digit_count = tensors * FERRY_CHECKSUM_DIGITS;
    if (value.size != DIGITS_AT + digit_count || value.data[FLAG_AT - 1] != ':' ||
        value.data[FLAG_AT + 1] != ':' || !is_hex(value.data + DIGITS_AT, digit_count))
        return ferry_format_error(path, FERRY_CHECKSUM_KEY " has no checksum for each tensor");
    *key = (ferry_checksum_key){value.data[FLAG_AT] == '1', value.data + DIGITS_AT};
    return 0;
}

uint32_t ferry_checksum_key_get(const ferry_checksum_key *key, size_t tensor)
{
    return checksum_at(key->digits + tensor * FERRY_CHECKSUM_DIGITS);
}
