/* A writer gets pieces of every size, through its ring and past it. */
#include <errno.h>
#include <string.h>

#include "base/arithmetic.h"
#include "chance.h"
#include "checks.h"
#include "drive.h"
#include "workloads.h"

enum { MOST_PIECES = 16, LONGEST = 70 << 10 };

static int write_in_slices(ferry_writer *writer, const piece *source)
{
    int rc = -ETIMEDOUT;
    for (size_t done = 0, taken; rc == -ETIMEDOUT; done += taken)
        rc = ferry_writer_write_some(writer, source->data + done, source->size - done,
                                     (int64_t)below(50000), &taken);
    return rc;
}

static int append(ferry_writer *writer, const piece *source)
{
    if (one_in(4))
        return ferry_writer_submit(writer, &(ferry_segment){source->data, source->size, 0, NULL},
                                   NULL);
    const int rc = one_in(3) ? write_in_slices(writer, source)
                             : ferry_writer_write(writer, source->data, source->size);
    memset(source->data, 0xDD, source->size);
    return rc;
}

void sequential_writer(ferry_engine *engine)
{
    static char model[MOST_PIECES * LONGEST];
    piece old = piece_make(1 + below(100), 0);
    drive_put(PATH, old.data, old.size);
    ferry_writer_options options = {.struct_size = sizeof options};
    options.buffer_size = below(9) * FERRY_UNIT;
    options.buffers = 2 + (uint32_t)below(3);
    ferry_writer *writer;
    require(ferry_writer_open(engine, PATH, &options, &writer) == 0, "the writer does not open");

    piece pieces[MOST_PIECES];
    const size_t count = below(MOST_PIECES + 1);
    size_t size = 0;
    bool is_sound = true;
    for (piece *each = pieces; each < pieces + count; each++) {
        *each = piece_make(some_extent(LONGEST), size);
        memcpy(model + size, each->data, each->size);
        size += each->size;
        const bool was_taken = worked(append(writer, each), "appending");
        require(is_sound || !was_taken, "a writer forgot its failure");
        is_sound = was_taken &&
                   (!one_in(8) || worked(ferry_writer_drain(writer, FERRY_FOREVER), "draining"));
        require(!is_sound || ferry_writer_size(writer) == size, "the writer's size is wrong");
        dawdle();
    }

    const bool aborts = one_in(8);
    if (aborts)
        ferry_writer_abort(writer);
    const int rc = ferry_writer_close(writer);
    require(rc < 0 || (is_sound && !aborts), "a writer published after its end");
    if (!aborts)
        worked(rc, "closing");
    const bool is_new = was_published(rc);
    check_save(rc, is_new ? model : old.data, is_new ? size : old.size);
    for (piece *each = pieces; each < pieces + count; each++) {
        require(!drive_is_using(each->data, each->size), "a closed writer still uses memory");
        piece_free(each);
    }
    ferry_writer_free(writer);
    piece_free(&old);
}
