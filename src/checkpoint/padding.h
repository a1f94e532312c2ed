/*
 * Version 2 of the checksums: they and the caller's order are white space before a header's
 * closing brace. No JSON parser shows that to a tool. See docs/reference/formats.md.
 */
#ifndef FERRY_CHECKPOINT_PADDING_H
#define FERRY_CHECKPOINT_PADDING_H

#include <stddef.h>
#include <stdint.h>

typedef struct ferry_padding {
    const char *records; /* One for each tensor, in the order that the header lists them. */
    size_t count;
} ferry_padding;

typedef struct ferry_padding_record {
    uint32_t checksum;
    uint32_t rank; /* The tensor's place in the order that it was given in. */
} ferry_padding_record;

/* How many bytes it takes, with the brace. */
size_t ferry_padding_size(size_t count);

/* Set one of the count records at the end of a header. */
void ferry_padding_set(char *header, size_t size, size_t count, size_t index,
                       ferry_padding_record record);

/* End the header, once all else in it is final. */
void ferry_padding_finish(char *header, size_t size, size_t count);

/*
 * Returns 1 if the header is as we wrote it, 0 if it has no checksums that this release knows, or
 * an error if it is damaged. The count and the ranks are still to be checked against the JSON.
 */
int ferry_padding_find(const char *header, size_t size, const char *path, ferry_padding *padding);

ferry_padding_record ferry_padding_get(const ferry_padding *padding, size_t index);

#endif
