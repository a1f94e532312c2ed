/* Reads and writes that overlap on one open file. The model applies them one by one, afterwards. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "chance.h"
#include "checks.h"
#include "drive.h"
#include "workloads.h"

enum { MOST_REQUESTS = 10, MOST_SEGMENTS = 3, LONGEST = 300 << 10, FURTHEST = 100 << 10 };
enum { LARGEST_FILE = FURTHEST + MOST_SEGMENTS * LONGEST };

/* A failed write leaves its bytes unknown, and the size somewhere between two bounds. */
static struct {
    char bytes[LARGEST_FILE];
    bool is_unknown[LARGEST_FILE];
    uint64_t least_size, most_size;
} model;

typedef struct operation {
    ferry_request *request;
    bool writes, has_checksums, was_cancelled, was_awaited;
    size_t count;
    piece pieces[MOST_SEGMENTS];
    uint64_t offsets[MOST_SEGMENTS], end;
    uint32_t checksums[MOST_SEGMENTS];
} operation;

static void submit(operation *op, ferry_file *file, bool may_write)
{
    *op = (operation){.writes = may_write && !one_in(3), .has_checksums = one_in(3)};
    op->count = one_in(2) ? 1 : below(MOST_SEGMENTS + 1);
    const bool is_in_order = op->writes && op->has_checksums;
    ferry_segment segments[MOST_SEGMENTS];
    uint64_t offset = 0;
    for (size_t i = 0; i < op->count; i++) {
        if (i == 0 || (!is_in_order && one_in(2)))
            offset = some_extent(FURTHEST);
        op->pieces[i] = piece_make(some_extent(one_in(8) ? LONGEST : FURTHEST / 2), offset);
        op->offsets[i] = offset;
        segments[i] = (ferry_segment){op->pieces[i].data, op->pieces[i].size, offset, NULL};
        offset += segments[i].size;
        op->end = ferry_max(op->end, segments[i].size ? offset : 0);
    }
    const ferry_transfer_options options = {.struct_size = sizeof options,
                                            .validate = one_in(6) ? FERRY_ON : FERRY_OFF,
                                            .checksums = op->has_checksums ? op->checksums : NULL};
    const int rc = (op->writes ? ferry_write_many : ferry_read_many)(file, segments, op->count,
                                                                     &options, &op->request);
    require(rc == 0, "a request was refused");
}

static void compare(const char *found, uint64_t offset, size_t size, const char *what)
{
    if (memcmp(found, model.bytes + offset, size) != 0)
        for (size_t i = 0; i < size; i++)
            require(found[i] == model.bytes[offset + i] || model.is_unknown[offset + i],
                    "%s has a wrong byte at offset %zu", what, (size_t)offset + i);
}

static int apply(operation *op)
{
    const int rc = outcome(op->request, op->was_cancelled, op->pieces, op->count);
    if (op->writes) {
        require(rc != -ENODATA, "a write met the end of the file");
        model.most_size = ferry_max(model.most_size, op->end);
        model.least_size = ferry_max(model.least_size, rc == 0 ? op->end : 0);
    } else {
        require(rc != 0 || op->end <= model.most_size, "a read went past the end of the file");
        require(rc != -ENODATA || op->end > model.least_size, "the file is too short");
    }
    for (size_t i = 0; i < op->count; i++) {
        piece *each = &op->pieces[i];
        if (op->writes) {
            memcpy(model.bytes + op->offsets[i], each->data, each->size);
            memset(model.is_unknown + op->offsets[i], rc != 0, each->size);
        } else if (rc == 0) {
            compare(each->data, op->offsets[i], each->size, "a read");
        }
        require(rc != 0 || !op->has_checksums ||
                    op->checksums[i] == ferry_crc32(0, each->data, each->size),
                "a checksum is wrong");
        piece_free(each);
    }
    ferry_request_free(op->request);
    return rc;
}

typedef struct ending {
    int rc; /* Of the sync or the close. */
    bool is_published, has_lost_a_write;
} ending;

static ending play_round(ferry_file *file, bool may_write, int (*settle)(ferry_file *))
{
    operation ops[MOST_REQUESTS];
    const size_t count = 1 + below(MOST_REQUESTS);
    const bool cancels = one_in(4);
    for (size_t i = 0; i < count; i++) {
        submit(&ops[i], file, may_write);
        dawdle();
        operation *earlier = &ops[below(i + 1)];
        if (cancels && one_in(3)) {
            earlier->was_cancelled |= ferry_request_cancel(earlier->request);
        } else if (one_in(5)) {
            outcome(earlier->request, earlier->was_cancelled, earlier->pieces, earlier->count);
            earlier->was_awaited = true;
        }
    }
    ending end = {.rc = settle(file)};
    end.is_published = was_published(end.rc);
    for (operation *op = ops; op < ops + count; op++) {
        require(ferry_request_done(op->request), "a request outlived a sync or a close");
        const bool is_lost = apply(op) < 0 && op->writes;
        require(!is_lost || op->was_cancelled || op->was_awaited || end.rc < 0,
                "nobody heard of a failed write");
        end.has_lost_a_write |= is_lost;
    }
    return end;
}

static void check_file(void)
{
    size_t size;
    char *found = drive_get(PATH, &size);
    require(model.least_size <= size && size <= model.most_size, "the file's size is wrong");
    compare(found, 0, size, "the file");
    free(found);
}

void overlapping_requests(ferry_engine *engine)
{
    const unsigned flags = (unsigned[]){FERRY_OPEN_READ, FERRY_OPEN_WRITE, FERRY_OPEN_WRITE,
                                        FERRY_OPEN_REPLACE}[below(4)];
    const bool replaces = flags == FERRY_OPEN_REPLACE;
    piece old = piece_make(some_extent(FURTHEST + LONGEST), 0);
    drive_put(PATH, old.data, old.size);
    memset(&model, 0, sizeof model);
    model.least_size = model.most_size = replaces ? 0 : old.size;
    memcpy(model.bytes, old.data, model.most_size);

    ferry_file *file;
    require(ferry_file_open(engine, PATH, flags, &file) == 0, "the file does not open");
    bool has_lost_a_write = false;
    for (uint64_t rounds = below(3); rounds > 0; rounds--) {
        const ending sync = play_round(file, flags, ferry_file_sync);
        require(sync.rc < 0 || replaces || drive_is_durable(PATH),
                "a power cut could undo what was synced");
        has_lost_a_write |= sync.has_lost_a_write;
    }
    const ending close = play_round(file, flags, ferry_file_close);
    has_lost_a_write |= close.has_lost_a_write;
    require(close.rc == 0 || has_lost_a_write || drive_has_failed(), "closing failed for no cause");
    ferry_file_free(file);

    if (!replaces) {
        check_file();
    } else if (close.is_published) {
        require(!has_lost_a_write, "a file with a lost write was published");
        check_save(close.rc, model.bytes, model.most_size);
    } else {
        check_save(close.rc, old.data, old.size);
    }
    piece_free(&old);
}
