/* Threads write unaligned records side by side, through one handle or one each. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "chance.h"
#include "checks.h"
#include "drive.h"
#include "workloads.h"

enum { THREADS = 3, RECORDS = 12 };

typedef struct record {
    piece bytes;
    uint64_t offset, writer;
    ferry_request *request;
    bool is_written;
} record;

typedef struct writer {
    uint64_t number;
    ferry_file *file;
    record *records;
    pthread_t thread;
} writer;

static void *write_own_records(void *argument)
{
    const writer *self = argument;
    const size_t first = below(RECORDS);
    for (size_t i = 0; i < RECORDS; i++) {
        record *each = &self->records[(first + 5 * i) % RECORDS];
        if (each->writer != self->number)
            continue;
        const int rc = ferry_write(self->file, each->bytes.data, each->bytes.size, each->offset,
                                   &each->request);
        require(rc == 0, "a write was refused");
        dawdle();
    }
    for (record *each = self->records; each < self->records + RECORDS; each++)
        if (each->writer == self->number) {
            each->is_written = outcome(each->request, false, &each->bytes, 1) == 0;
            ferry_request_free(each->request);
        }
    return NULL;
}

void neighbouring_writers(ferry_engine *engine)
{
    record records[RECORDS];
    uint64_t end = 0;
    for (record *each = records; each < records + RECORDS; each++) {
        *each = (record){piece_make(1 + some_extent(9000), end), end, below(THREADS), NULL, false};
        end += each->bytes.size;
    }
    piece old = piece_make(below(end + 1), 0);
    drive_put(PATH, old.data, old.size);

    writer writers[THREADS];
    const size_t handles = one_in(3) ? 1 : THREADS;
    for (size_t i = 0; i < THREADS; i++) {
        writers[i] = (writer){.number = i, .records = records};
        if (i < handles)
            require(ferry_file_open(engine, PATH, FERRY_OPEN_WRITE, &writers[i].file) == 0,
                    "the file does not open");
        else
            writers[i].file = writers[0].file;
        pthread_create(&writers[i].thread, NULL, write_own_records, &writers[i]);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(writers[i].thread, NULL);
    for (size_t i = 0; i < handles; i++) {
        require(ferry_file_close(writers[i].file) == 0, "closing repeated a failure");
        ferry_file_free(writers[i].file);
    }

    size_t size;
    char *found = drive_get(PATH, &size);
    require(old.size <= size && size <= end, "the file's size is wrong");
    for (record *each = records; each < records + RECORDS; each++) {
        const size_t length = each->bytes.size;
        require(!each->is_written || (each->offset + length <= size &&
                                      memcmp(found + each->offset, each->bytes.data, length) == 0),
                "record %td was damaged by a neighbour", each - records);
        piece_free(&each->bytes);
    }
    free(found);
    piece_free(&old);
}
