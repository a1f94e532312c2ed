#include "checkpoint/header.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/checksum_key.h"
#include "checkpoint/format.h"
#include "checkpoint/json.h"
#include "checkpoint/kinds.h"
#include "checkpoint/name_map.h"
#include "checkpoint/padding.h"
#include "checkpoint/quote.h"

#define IS(text, literal) ferry_text_equals(text, (ferry_text){literal, sizeof(literal) - 1})

typedef struct parser {
    ferry_json json;
    const char *path;
    uint64_t data_start;
    ferry_name_map tensors, metadata;
    int64_t *shapes;
    size_t shapes_used, shapes_room;
    bool has_metadata;
    ferry_text checksum_key; /* Its value. data is NULL without one. */
} parser;

/* A field that should be a list of whole numbers. */
typedef struct number_list {
    ferry_text source; /* data is NULL if the field is missing. */
    size_t count;      /* SIZE_MAX if it is no list, or is too long. */
    bool is_valid;
    uint64_t values[FERRY_MAX_DIMENSIONS];
} number_list;

typedef struct tensor_fields {
    ferry_text dtype; /* Its source, if it is no string. */
    bool dtype_is_string;
    number_list shape, offsets;
} tensor_fields;

int ferry_header_length(ferry_text head, uint64_t file_size, const char *path, size_t *length)
{
    uint64_t stated = 0;
    for (size_t i = ferry_min(head.size, FERRY_LENGTH_BYTES); i-- > 0;)
        stated = stated << 8 | (unsigned char)head.data[i];
    const int first = ferry_first_header_byte(head);
    const bool opens_like_json = first == '{' || first < 0;
    if (opens_like_json && stated <= FERRY_MAX_HEADER_BYTES &&
        FERRY_LENGTH_BYTES + stated <= file_size) {
        *length = stated;
        return 0;
    }

    const ferry_kind kind = ferry_identify(head);
    if (kind != FERRY_KIND_SAFETENSORS && kind != FERRY_KIND_UNKNOWN)
        return ferry_wrong_kind(path, kind, "a safetensors file");
    if (file_size < FERRY_LENGTH_BYTES)
        return ferry_format_error(
            path, "the file is truncated: %s bytes are too few for a safetensors file",
            ferry_commas(file_size).text);
    if (!opens_like_json)
        return ferry_format_error(
            path, "not a safetensors file, or a damaged one: it starts with %s",
            ferry_quote_bytes((ferry_text){head.data, ferry_min(head.size, 16)}).text);
    if (stated > FERRY_MAX_HEADER_BYTES)
        return ferry_format_error(path, "the header length, %s, is past the limit of %s bytes",
                                  ferry_commas(stated).text,
                                  ferry_commas(FERRY_MAX_HEADER_BYTES).text);
    return ferry_format_error(path,
                              "the file is truncated: it has %s bytes, and a header length of %s",
                              ferry_commas(file_size).text, ferry_commas(stated).text);
}

static int read_metadata(parser *self)
{
    ferry_json *json = &self->json;
    ferry_name_map_destroy(&self->metadata);
    self->checksum_key = (ferry_text){0};
    self->has_metadata = ferry_json_peek(json) == '{';
    bool is_valid = self->has_metadata || IS(ferry_json_skip(json), "null");
    for (bool more = self->has_metadata && ferry_json_enter(json, '}'); more;
         more = is_valid && ferry_json_go_on(json, '}')) {
        const ferry_text key = ferry_json_key(json);
        ferry_text value;
        is_valid = ferry_json_string(json, &value);
        if (!is_valid) {
            ferry_json_skip(json);
        } else if (IS(key, FERRY_CHECKSUM_KEY)) {
            self->checksum_key = value;
        } else {
            ferry_metadata *pair = ferry_name_map_put(&self->metadata, key);
            if (!pair)
                return ferry_no_memory();
            pair->value = value;
        }
    }
    return is_valid
               ? 0
               : ferry_format_error(self->path, FERRY_METADATA_NAME " must map strings to strings");
}

static void read_numbers(ferry_json *json, number_list *list)
{
    list->count = SIZE_MAX;
    list->is_valid = true;
    if (ferry_json_peek(json) != '[') {
        list->source = ferry_json_skip(json);
        return;
    }
    const char *first = json->next;
    size_t count = 0;
    for (bool more = ferry_json_enter(json, ']'); more;
         more = ferry_json_go_on(json, ']'), count++) {
        if (count >= FERRY_MAX_DIMENSIONS || !ferry_json_count(json, &list->values[count])) {
            list->is_valid = false;
            ferry_json_skip(json);
        }
    }
    list->source = (ferry_text){first, (size_t)(json->next - first)};
    list->count = count <= FERRY_MAX_DIMENSIONS ? count : SIZE_MAX;
}

static void read_fields(ferry_json *json, tensor_fields *fields)
{
    fields->dtype.data = fields->shape.source.data = fields->offsets.source.data = NULL;
    if (ferry_json_peek(json) != '{') {
        ferry_json_skip(json);
        return;
    }
    for (bool more = ferry_json_enter(json, '}'); more; more = ferry_json_go_on(json, '}')) {
        const ferry_text key = ferry_json_key(json);
        if (IS(key, "shape"))
            read_numbers(json, &fields->shape);
        else if (IS(key, "data_offsets"))
            read_numbers(json, &fields->offsets);
        else if (!IS(key, "dtype"))
            ferry_json_skip(json);
        else if (!(fields->dtype_is_string = ferry_json_string(json, &fields->dtype)))
            fields->dtype = ferry_json_skip(json);
    }
}

#define REFUSE(problem, ...)                                                                       \
    ferry_format_error(path, "tensor %s " problem, ferry_quote(tensor->name).text, __VA_ARGS__)

static int check_size(const ferry_header_tensor *tensor, const number_list *shape, const char *path)
{
    /* Zeros are left out, since frameworks overflow on the other sizes of an empty tensor too. */
    unsigned __int128 bits = tensor->dtype->bits;
    bool is_empty = false;
    for (size_t i = 0; i < shape->count; i++) {
        const uint64_t length = shape->values[i];
        is_empty |= !length;
        if (length > INT64_MAX ||
            (bits *= length ? length : 1) > (unsigned __int128)FERRY_MAX_OFFSET * 8)
            return REFUSE("has the shape %s, which is past the limit of 2^62 bytes",
                          ferry_quote_json(shape->source).text);
    }
    if ((is_empty ? 0 : bits) != (unsigned __int128)tensor->size * 8)
        return REFUSE("has %s bytes, which is wrong for %s of shape %s",
                      ferry_commas(tensor->size).text, tensor->dtype->name,
                      ferry_quote_json(shape->source).text);
    return 0;
}

static int apply_fields(ferry_header_tensor *tensor, const tensor_fields *fields, const char *path)
{
    const number_list *shape = &fields->shape, *offsets = &fields->offsets;
    if (!fields->dtype.data || !shape->source.data || !offsets->source.data || offsets->count != 2)
        return REFUSE("needs %s", "a dtype, a shape and two data_offsets");
    if (!fields->dtype_is_string)
        return REFUSE("has the unknown dtype %s", ferry_quote_json(fields->dtype).text);
    if (!(tensor->dtype = ferry_dtype_find(fields->dtype.data, fields->dtype.size)))
        return REFUSE("has the unknown dtype %s", ferry_quote(fields->dtype).text);
    if (!offsets->is_valid || offsets->values[0] > offsets->values[1] ||
        offsets->values[1] > FERRY_MAX_OFFSET)
        return REFUSE("has the invalid data_offsets %s", ferry_quote_json(offsets->source).text);
    if (shape->count == SIZE_MAX)
        return REFUSE("needs a shape that is a list of up to %d sizes", FERRY_MAX_DIMENSIONS);
    if (!shape->is_valid)
        return REFUSE("has the invalid shape %s", ferry_quote_json(shape->source).text);
    tensor->offset = offsets->values[0];
    tensor->size = offsets->values[1] - offsets->values[0];
    tensor->dimensions = (uint32_t)shape->count;
    return check_size(tensor, shape, path);
}

static int keep_shape(parser *self, ferry_header_tensor *tensor, const number_list *shape)
{
    if (self->shapes_room - self->shapes_used < FERRY_MAX_DIMENSIONS) {
        const size_t room = 2 * (self->shapes_room + FERRY_MAX_DIMENSIONS);
        int64_t *shapes = reallocarray(self->shapes, room, sizeof *shapes);
        if (!shapes)
            return ferry_no_memory();
        self->shapes = shapes;
        self->shapes_room = room;
    }
    tensor->shape_at = (uint32_t)self->shapes_used;
    memcpy(self->shapes + self->shapes_used, shape->values, shape->count * sizeof *self->shapes);
    self->shapes_used += shape->count;
    return 0;
}

/* Of two with one name the later counts, as in the stock library. */
static int read_tensor(parser *self, ferry_text name)
{
    tensor_fields fields;
    read_fields(&self->json, &fields);
    if (self->json.fault)
        return 0;
    ferry_header_tensor *tensor = ferry_name_map_put(&self->tensors, name);
    int rc = tensor ? apply_fields(tensor, &fields, self->path) : ferry_no_memory();
    if (rc < 0)
        return rc;
    tensor->offset += self->data_start;
    return keep_shape(self, tensor, &fields.shape);
}

static int read_members(parser *self)
{
    ferry_json *json = &self->json;
    int rc = 0;
    if (ferry_json_peek(json) == '{') {
        for (bool more = ferry_json_enter(json, '}'); more;
             more = rc == 0 && ferry_json_go_on(json, '}')) {
            const ferry_text name = ferry_json_key(json);
            rc = IS(name, FERRY_METADATA_NAME) ? read_metadata(self) : read_tensor(self, name);
        }
    } else {
        ferry_json_skip(json);
        rc = ferry_format_error(self->path, "the safetensors header is not a JSON object");
    }
    if (rc == 0)
        ferry_json_finish(json);
    if (json->fault)
        return ferry_format_error(self->path,
                                  "the safetensors header is not valid JSON: %s (byte %zu)",
                                  json->fault, json->fault_offset);
    return rc;
}

/* Empty tensors at one place stay in the header's order, which is that of their names' text. */
static int compare_places(const void *first, const void *second)
{
    const ferry_header_tensor *a = first, *b = second;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    return (a->name.data > b->name.data) - (a->name.data < b->name.data);
}

static int check_coverage(ferry_header *header, uint64_t start, uint64_t file_size,
                          const char *path)
{
    for (size_t i = 1; i < header->tensor_count; i++) {
        if (compare_places(&header->tensors[i - 1], &header->tensors[i]) > 0) {
            qsort(header->tensors, header->tensor_count, sizeof *header->tensors, compare_places);
            break;
        }
    }
    uint64_t end = start;
    for (size_t i = 0; i < header->tensor_count; i++) {
        const ferry_header_tensor *tensor = &header->tensors[i];
        if (tensor->offset != end)
            return REFUSE("%s",
                          tensor->offset < end ? "overlaps another" : "has unused bytes before it");
        end += tensor->size;
    }
    if (end != file_size)
        return ferry_format_error(path, "the file %s: it has %s bytes, and its header describes %s",
                                  file_size < end ? "is truncated" : "has trailing bytes",
                                  ferry_commas(file_size).text, ferry_commas(end).text);
    return 0;
}

static int apply_checksum_key(ferry_header *header, ferry_text value, bool checks, const char *path)
{
    ferry_checksum_key key;
    const int rc = ferry_checksum_key_parse(value, header->tensor_count, path, &key);
    if (rc < 0)
        return checks ? rc : 0;
    header->has_metadata = key.has_metadata;
    if (!key.has_metadata)
        header->metadata_count = 0;
    header->has_checksums = checks;
    for (size_t i = 0; checks && i < header->tensor_count; i++)
        header->tensors[i].checksum = ferry_checksum_key_get(&key, i);
    return 0;
}

static int apply_padding(ferry_header *header, const ferry_padding *padding, bool checks,
                         const char *path)
{
    if (padding->count != header->tensor_count)
        return checks ? ferry_format_error(path, "the header has no checksum for each tensor") : 0;
    header->has_checksums = checks;
    header->has_ranks = true;
    for (size_t i = 0; i < header->tensor_count; i++) {
        const ferry_padding_record record = ferry_padding_get(padding, i);
        header->tensors[i].checksum = checks ? record.checksum : 0;
        header->tensors[i].rank = record.rank;
    }
    return 0;
}

int ferry_header_parse(char *text, size_t length, uint64_t file_size, bool checks, const char *path,
                       ferry_header *header)
{
    *header = (ferry_header){0};
    ferry_padding padding;
    const int is_padded = ferry_padding_find(text, length, path, &padding);
    const int has_key =
        is_padded ? 0 : ferry_checksum_key_check_header((ferry_text){text, length}, path);
    if (checks && (is_padded < 0 || has_key < 0))
        return is_padded ? is_padded : has_key;

    parser self = {.json = ferry_json_begin(text, length),
                   .path = path,
                   .data_start = FERRY_LENGTH_BYTES + length,
                   .tensors = FERRY_NAME_MAP_OF(ferry_header_tensor),
                   .metadata = FERRY_NAME_MAP_OF(ferry_metadata)};
    int rc = read_members(&self);
    ferry_name_map_freeze(&self.tensors);
    ferry_name_map_freeze(&self.metadata);
    *header = (ferry_header){.tensors = self.tensors.items,
                             .tensor_count = self.tensors.count,
                             .shapes = self.shapes,
                             .metadata = self.metadata.items,
                             .metadata_count = self.metadata.count,
                             /* A copy of our key, alone, is nobody's metadata. */
                             .has_metadata = self.checksum_key.data ? self.metadata.count > 0
                                                                    : self.has_metadata};
    if (rc == 0)
        rc = check_coverage(header, self.data_start, file_size, path);
    if (rc == 0 && is_padded > 0)
        rc = apply_padding(header, &padding, checks, path);
    if (rc == 0 && has_key > 0 && self.checksum_key.data)
        rc = apply_checksum_key(header, self.checksum_key, checks, path);
    if (rc < 0)
        ferry_header_destroy(header);
    return rc;
}

void ferry_header_destroy(ferry_header *header)
{
    free(header->tensors);
    free(header->shapes);
    free(header->metadata);
    *header = (ferry_header){0};
}
