#include "checkpoint/padding.h"

#include "base/error.h"

/* A word is 32 bits, two to a character, highest first. */
static const char digits[4] = {' ', '\t', '\n', '\r'};
/* One more than each digit's value, and 0 for any other byte. */
static const uint8_t values[256] = {[' '] = 1, ['\t'] = 2, ['\n'] = 3, ['\r'] = 4};
#define WORD ((size_t)16)
#define RECORD (2 * WORD)
#define MAGIC 0x66657272U
enum { THIS_VERSION = 2 };

/* The words before a header's closing brace. The checksum covers all that comes before it. */
enum { COUNT, VERSION, CHECKSUM, LENGTH, MARK, FOOTER_WORDS };
#define FOOTER (FOOTER_WORDS * WORD + 1)

static void put(char *text, uint32_t value)
{
    for (size_t i = WORD; i-- > 0; value >>= 2)
        text[i] = digits[value & 3];
}

/* Returns -1 if it is not a word. */
static int64_t get(const char *text)
{
    int64_t value = 0;
    for (size_t i = 0; i < WORD; i++) {
        const int digit = values[(unsigned char)text[i]];
        if (!digit)
            return -1;
        value = value << 2 | (digit - 1);
    }
    return value;
}

static uint32_t checksum_of(const char *header, size_t size)
{
    return ferry_crc32(0, header, size - FOOTER + CHECKSUM * WORD);
}

size_t ferry_padding_size(size_t count)
{
    return count * RECORD + FOOTER;
}

void ferry_padding_set(char *header, size_t size, size_t count, size_t index,
                       ferry_padding_record record)
{
    char *text = header + size - ferry_padding_size(count) + index * RECORD;
    put(text, record.checksum);
    put(text + WORD, record.rank);
}

void ferry_padding_finish(char *header, size_t size, size_t count)
{
    char *footer = header + size - FOOTER;
    put(footer + COUNT * WORD, (uint32_t)count);
    put(footer + VERSION * WORD, THIS_VERSION);
    put(footer + CHECKSUM * WORD, checksum_of(header, size));
    put(footer + LENGTH * WORD, (uint32_t)size);
    put(footer + MARK * WORD, MAGIC);
    header[size - 1] = '}';
}

int ferry_padding_find(const char *header, size_t size, const char *path, ferry_padding *padding)
{
    if (size < FOOTER)
        return 0;
    const char *footer = header + size - FOOTER;
    const int64_t version = get(footer + VERSION * WORD), count = get(footer + COUNT * WORD);
    /* Two independent signs, so that damage to one can't switch checking off. */
    const bool is_marked =
        get(footer + MARK * WORD) == MAGIC && get(footer + LENGTH * WORD) == (int64_t)size;
    const bool matches = version > 0 && get(footer + CHECKSUM * WORD) == checksum_of(header, size);
    if (is_marked != matches)
        return ferry_checksum_error(path, FERRY_NO_OFFSET,
                                    "the header is damaged: it does not match its checksum");
    if (!is_marked || version != THIS_VERSION)
        return 0;
    if (count < 0 || (size_t)count > (size - FOOTER) / RECORD)
        return ferry_format_error(path, "the header claims more checksums than it has room for");
    *padding = (ferry_padding){footer - (size_t)count * RECORD, (size_t)count};
    return 1;
}

ferry_padding_record ferry_padding_get(const ferry_padding *padding, size_t index)
{
    const char *text = padding->records + index * RECORD;
    return (ferry_padding_record){(uint32_t)get(text), (uint32_t)get(text + WORD)};
}
