#include "checkpoint/write/item.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/utf8.h"
#include "checkpoint/format.h"
#include "checkpoint/quote.h"

static int compare_names(const void *first, const void *second)
{
    const ferry_text a = ((const ferry_item *)first)->name, b = ((const ferry_item *)second)->name;
    const int order = memcmp(a.data, b.data, ferry_min(a.size, b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static int compare_places(const void *first, const void *second)
{
    const ferry_item *a = *(ferry_item *const *)first, *b = *(ferry_item *const *)second;
    if (a->dtype != b->dtype)
        return a->dtype > b->dtype ? -1 : 1;
    return compare_names(a, b);
}

void ferry_items_sort(ferry_item **items, size_t count)
{
    qsort((void *)items, count, sizeof(ferry_item *), compare_places);
}

bool ferry_is_utf8(ferry_text text)
{
    if (text.size && !text.data)
        return false;
    for (size_t at = 0, length; at < text.size; at += length) {
        length = 1;
        if ((unsigned char)text.data[at] < 0x80)
            continue;
        char character[5] = ""; /* The text need not end in a NUL. */
        memcpy(character, text.data + at, ferry_min(4, text.size - at));
        uint32_t code;
        length = ferry_utf8_decode(character, &code);
        if (!length)
            return false;
    }
    return true;
}

/* Returns what is wrong with it, or NULL. */
static const char *measure(const ferry_tensor *tensor, const ferry_dtype *dtype, uint64_t *size)
{
    if (!dtype)
        return "has no dtype that safetensors knows";
    if (tensor->dimensions > FERRY_MAX_DIMENSIONS)
        return "has more than 64 dimensions";
    if (tensor->dimensions && !tensor->shape)
        return "has dimensions, but its shape is NULL";
    /* Zeros are left out, as readers leave them out. */
    uint64_t bits = dtype->bits;
    bool is_empty = false;
    for (size_t i = 0; i < tensor->dimensions; i++) {
        if (tensor->shape[i] < 0)
            return "has a negative size";
        if (tensor->shape[i] == 0)
            is_empty = true;
        else if (__builtin_mul_overflow(bits, (uint64_t)tensor->shape[i], &bits))
            return "is too large";
    }
    *size = is_empty ? 0 : bits / 8;
    return !is_empty && bits % 8 ? "does not fill a whole number of bytes" : NULL;
}

static int make(const ferry_tensor *tensor, const char *path, ferry_item **out)
{
    const ferry_text name = {tensor->name.size ? tensor->name.data : "", tensor->name.size};
    if (name.size > FERRY_MAX_HEADER_BYTES || !ferry_is_utf8(name))
        return ferry_argument_error(-EINVAL, path, "a name is not UTF-8 that fits in a header");
    if (ferry_text_equals(name, ferry_text_of(FERRY_METADATA_NAME)))
        return ferry_argument_error(-EINVAL, path,
                                    "safetensors reserves the name '" FERRY_METADATA_NAME "'");
    const ferry_dtype *dtype =
        tensor->dtype ? ferry_dtype_find(tensor->dtype, strlen(tensor->dtype)) : NULL;
    uint64_t size = 0;
    const char *problem = measure(tensor, dtype, &size);
    if (problem)
        return ferry_argument_error(-EINVAL, path, "tensor %s %s", ferry_quote(name).text, problem);

    const size_t shape_bytes = tensor->dimensions * sizeof(int64_t);
    ferry_item *item = malloc(sizeof *item + shape_bytes + name.size);
    if (!item)
        return ferry_no_memory();
    *item = (ferry_item){.dtype = dtype, .size = size, .dimensions = tensor->dimensions};
    if (shape_bytes)
        memcpy(item->shape, tensor->shape, shape_bytes);
    item->name =
        (ferry_text){memcpy(item->shape + item->dimensions, name.data, name.size), name.size};
    *out = item;
    return 0;
}

static int add(ferry_items *items, const ferry_tensor *tensor, const char *path)
{
    if (items->count == items->capacity) {
        const size_t capacity = ferry_max(64, 2 * items->capacity);
        void *grown = reallocarray((void *)items->all, capacity, sizeof(ferry_item *));
        if (!grown)
            return ferry_no_memory();
        items->all = grown;
        items->capacity = capacity;
    }
    ferry_item *item;
    int rc = make(tensor, path, &item);
    if (rc < 0)
        return rc;
    ferry_item *const *found = tsearch(item, &items->by_name, compare_names);
    if (found && *found == item) {
        item->number = items->count;
        items->all[items->count++] = item;
        return 0;
    }
    rc = found ? ferry_argument_error(-EEXIST, path, "two tensors have the same name, %s",
                                      ferry_quote(item->name).text)
               : ferry_no_memory();
    free(item);
    return rc;
}

int ferry_items_add(ferry_items *items, const ferry_tensor *tensors, size_t count, const char *path)
{
    const size_t before = items->count;
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = add(items, &tensors[i], path);
    if (rc < 0)
        ferry_items_shorten(items, before);
    return rc;
}

void ferry_items_shorten(ferry_items *items, size_t count)
{
    while (items->count > count) {
        ferry_item *item = items->all[--items->count];
        tdelete(item, &items->by_name, compare_names);
        free(item);
    }
}

void ferry_items_free(ferry_items *items)
{
    tdestroy(items->by_name, free);
    free((void *)items->all);
    *items = (ferry_items){0};
}
