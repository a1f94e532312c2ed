/*
 * Save an array atomically, then read its two halves back at the same time.
 *
 *     cc roundtrip.c $(pkg-config --cflags --libs tensorferry) -o roundtrip
 *     ./roundtrip numbers.bin
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensorferry.h>

/* An odd count, because no size, address or offset has to be aligned. */
enum { COUNT = 1000003 };

static int numbers[COUNT];
static int loaded[COUNT];

static int load(const char *path)
{
    ferry_file *file;
    int rc = ferry_file_open(NULL, path, FERRY_OPEN_READ, &file);
    if (rc < 0)
        return rc;

    size_t half = sizeof loaded / 2;
    ferry_request *first = NULL;
    ferry_request *second = NULL;
    rc = ferry_read(file, loaded, half, 0, &first);
    if (rc == 0)
        rc = ferry_read(file, (char *)loaded + half, sizeof loaded - half, half, &second);
    /* Both run in the background, and this thread is free until it waits. */
    if (rc == 0)
        rc = ferry_request_wait(first, FERRY_FOREVER);
    if (rc == 0)
        rc = ferry_request_wait(second, FERRY_FOREVER);

    ferry_request_free(second);
    ferry_request_free(first);
    ferry_file_free(file);
    return rc;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: roundtrip FILE_TO_WRITE\n");
        return 2;
    }
    for (int i = 0; i < COUNT; i++)
        numbers[i] = i;

    /* NULL is the default engine, and the default options. */
    if (ferry_write_file(NULL, argv[1], numbers, sizeof numbers, 0, NULL) < 0 ||
        load(argv[1]) < 0) {
        fprintf(stderr, "roundtrip: %s\n", ferry_last_error()->message);
        return EXIT_FAILURE;
    }
    if (memcmp(numbers, loaded, sizeof numbers) != 0) {
        fprintf(stderr, "roundtrip: the numbers changed\n");
        return EXIT_FAILURE;
    }
    printf("%zu bytes went to %s and came back identical\n", sizeof numbers, argv[1]);
    return EXIT_SUCCESS;
}
