#include "checks.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "chance.h"
#include "drive.h"
#include "support/random.h"
#include "turns.h"
#include "workloads.h"

static const char margin[] = "keep off";

piece piece_make(size_t size, uint64_t offset)
{
    const size_t shift = FERRY_UNIT + (one_in(2) ? offset % FERRY_UNIT : below(99));
    void *allocation;
    require(posix_memalign(&allocation, FERRY_UNIT, shift + size + sizeof margin) == 0,
            "out of memory");
    const piece made = {(char *)allocation + shift, size, allocation};
    fill_random(made.data, size, below(UINT64_MAX));
    memcpy(made.data - sizeof margin, margin, sizeof margin);
    memcpy(made.data + size, margin, sizeof margin);
    return made;
}

void piece_free(piece *self)
{
    require(memcmp(self->data - sizeof margin, margin, sizeof margin) == 0 &&
                memcmp(self->data + self->size, margin, sizeof margin) == 0,
            "memory beside a segment was changed");
    free(self->allocation);
}

bool worked(int rc, const char *what)
{
    if (rc == 0)
        return true;
    require(drive_has_failed() && (rc == -EIO || rc == -ENOSPC), "%s gave %d for no cause", what,
            rc);
    const ferry_error *error = ferry_last_error();
    require(error->code == rc && *error->reason, "%s did not say why it failed", what);
    return false;
}

int outcome(ferry_request *request, bool was_cancelled, const piece *pieces, size_t count)
{
    int rc;
    while ((rc = ferry_request_wait(request, one_in(2) ? FERRY_FOREVER : (int64_t)below(100000))) ==
           -ETIMEDOUT) {
    }
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++) {
        require(!drive_is_using(pieces[i].data, pieces[i].size),
                "a finished request still uses its memory");
        size += pieces[i].size;
    }
    require(rc < 0 || count > 1 || ferry_request_bytes_moved(request) == size,
            "a request miscounted its bytes");
    require(was_cancelled == (rc == -ECANCELED), "cancel and wait disagree");
    if (!was_cancelled && rc != -ENODATA)
        worked(rc, "a request");
    return rc;
}

void dawdle(void)
{
    if (one_in(4))
        turns_sleep((int64_t)below(one_in(2) ? 10000 : 3000000));
}

bool was_published(int rc)
{
    return rc == 0 || strstr(ferry_last_error()->reason, "sync its directory");
}

void check_save(int rc, const char *data, size_t size)
{
    size_t found_size;
    char *found = drive_get(PATH, &found_size);
    require(found_size == size && memcmp(found, data, size) == 0, "the path holds the wrong file");
    require(rc < 0 || drive_is_durable(PATH), "a power cut could undo a save that has returned");
    free(found);
}
