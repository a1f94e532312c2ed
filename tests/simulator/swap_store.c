/* Puts, gets and deletes that seldom wait. A get must give what the put before it was given. */
#include <errno.h>
#include <string.h>

#include "chance.h"
#include "checks.h"
#include "workloads.h"

enum { KEYS = 5, CALLS = 30, LONGEST = 300 << 10 };

typedef struct call {
    ferry_request *request;
    piece memory;
    const struct call *put; /* For a get: the one that it follows. */
    bool was_cancelled, was_awaited;
    int status;
} call;

static void start(call *self, ferry_store *store, const char *key, const call *put)
{
    *self = (call){.put = put};
    const size_t size = put ? put->memory.size : some_extent(one_in(6) ? LONGEST : LONGEST / 10);
    self->memory = piece_make(size, put ? (uintptr_t)put->memory.data : 0);
    const ferry_segment segment = {self->memory.data, size, 0, NULL};
    const int rc =
        (put ? ferry_store_get : ferry_store_put)(store, key, 1, &segment, &self->request);
    require(rc == 0, "a put or a get was refused");
}

static void await(call *self)
{
    /* A get fails with -EIO after a cancelled put, which is no fault of the drive's. */
    const bool follows_cancel = self->put && self->put->was_cancelled;
    self->status = follows_cancel ? ferry_request_wait(self->request, FERRY_FOREVER)
                                  : outcome(self->request, self->was_cancelled, &self->memory, 1);
}

void swap_store(ferry_engine *engine)
{
    ferry_store *store;
    const char *const directories[] = {".", ".", "."};
    require(ferry_store_create(engine, directories, 1 + below(3), NULL, &store) == 0,
            "the store does not open");
    call calls[CALLS];
    const call *latest_put[KEYS] = {0};
    const bool cancels = one_in(4);
    for (call *next = calls; next < calls + CALLS;) {
        const size_t number = below(KEYS);
        const char key = (char)('a' + number);
        if (one_in(6)) {
            require(ferry_store_delete(store, &key, 1) == (latest_put[number] ? 0 : -ENOENT),
                    "deleting gave the wrong answer");
            latest_put[number] = NULL;
            continue;
        }
        start(next, store, &key, one_in(2) ? latest_put[number] : NULL);
        if (!next->put)
            latest_put[number] = next;
        dawdle();
        call *earlier = calls + below((uint64_t)(++next - calls));
        if (cancels && one_in(3)) {
            earlier->was_cancelled |= ferry_request_cancel(earlier->request);
        } else if (one_in(5)) {
            await(earlier);
            earlier->was_awaited = true;
        }
    }

    const bool is_closed_well = worked(ferry_store_close(store), "closing");
    ferry_store_free(store);
    for (call *each = calls; each < calls + CALLS; each++) {
        require(ferry_request_done(each->request), "a request outlived the store");
        await(each);
        if (each->put && each->status == 0)
            require(each->put->status == 0 &&
                        memcmp(each->memory.data, each->put->memory.data, each->memory.size) == 0,
                    "call %td got the wrong value", each - calls);
        require(each->put || each->status == 0 || each->was_cancelled || each->was_awaited ||
                    !is_closed_well,
                "nobody heard of a failed put");
    }
    for (call *each = calls; each < calls + CALLS; each++) {
        ferry_request_free(each->request);
        piece_free(&each->memory);
    }
}
