#include "checkpoint/write/json.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "checkpoint/format.h"
#include "checkpoint/quote.h"

/* Text that grows. Once memory has run out it takes no more, and end() says so. */
typedef struct output {
    ferry_json_text json;
    size_t capacity;
    bool has_failed;
} output;

static void put_bytes(output *out, const char *bytes, size_t size)
{
    if (out->has_failed || size == 0)
        return;
    if (size > out->capacity - out->json.size) {
        out->capacity = 2 * (out->json.size + size);
        char *grown = reallocarray(out->json.text, out->capacity, 1);
        out->has_failed = !grown;
        if (!grown)
            return;
        out->json.text = grown;
    }
    memcpy(out->json.text + out->json.size, bytes, size);
    out->json.size += size;
}

/* For short text. */
__attribute__((format(printf, 2, 3))) static void put(output *out, const char *format, ...)
{
    char text[160];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    put_bytes(out, text, strlen(text));
}

static void put_string(output *out, ferry_text text)
{
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    put_bytes(out, "\"", 1);
    size_t copied = 0;
    for (size_t i = 0; i < text.size; i++) {
        const unsigned char byte = (unsigned char)text.data[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        put_bytes(out, text.data + copied, i - copied);
        copied = i + 1;
        const char *found = memchr(escaped, byte, sizeof escaped - 1);
        if (found)
            put(out, "\\%c", letters[found - escaped]);
        else
            put(out, "\\u%04x", byte);
    }
    if (copied < text.size)
        put_bytes(out, text.data + copied, text.size - copied);
    put_bytes(out, "\"", 1);
}

static int end(const output *out, ferry_json_text *json)
{
    if (out->has_failed) {
        free(out->json.text);
        return ferry_no_memory();
    }
    *json = out->json;
    return 0;
}

int ferry_json_of_metadata(const ferry_metadata *metadata, size_t count, const char *path,
                           ferry_json_text *json)
{
    output out = {0};
    if (!metadata)
        return count ? ferry_argument_error(-EINVAL, path, "metadata is NULL") : end(&out, json);
    for (size_t i = 0; i < count; i++)
        if (!ferry_is_utf8(metadata[i].key) || !ferry_is_utf8(metadata[i].value))
            return ferry_argument_error(-EINVAL, path, "metadata entry %zu is not UTF-8", i);

    put(&out, "\"" FERRY_METADATA_NAME "\":{");
    for (size_t i = 0, kept = 0; i < count; i++) {
        const ferry_text key = metadata[i].key;
        /* Copied from an older file, whose checksums they are. */
        if (ferry_text_equals(key, ferry_text_of(FERRY_CHECKSUM_KEY)))
            continue;
        put_bytes(&out, ",", kept++ > 0);
        put_string(&out, key);
        put(&out, ":");
        put_string(&out, metadata[i].value);
    }
    put(&out, "}");
    return end(&out, json);
}

int ferry_json_of_header(ferry_json_text metadata, ferry_item *const *items, size_t count,
                         ferry_json_text *json)
{
    output out = {0};
    put(&out, "{");
    put_bytes(&out, metadata.text, metadata.size);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; offset += items[i++]->size) {
        const ferry_item *item = items[i];
        put_bytes(&out, ",", i > 0 || metadata.size > 0);
        put_string(&out, item->name);
        put(&out, ":{\"dtype\":\"%s\",\"shape\":[", item->dtype->name);
        for (size_t axis = 0; axis < item->dimensions; axis++)
            put(&out, "%s%" PRId64, axis ? "," : "", item->shape[axis]);
        put(&out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset, offset + item->size);
    }
    return end(&out, json);
}

int ferry_json_of_index(const ferry_items *items, const ferry_shard_name *shards,
                        ferry_json_text *json)
{
    uint64_t total = 0;
    for (size_t i = 0; i < items->count; i++)
        total += items->all[i]->size;
    output out = {0};
    put(&out, "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n", total);
    put(&out, "  \"weight_map\": {");
    for (size_t i = 0; i < items->count; i++) {
        put(&out, "%s\n    ", i ? "," : "");
        put_string(&out, items->all[i]->name);
        put(&out, ": \"%s\"", shards[items->all[i]->shard].text);
    }
    put(&out, "\n  }\n}\n");
    return end(&out, json);
}
