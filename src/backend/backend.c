#include "backend/backend.h"

#include <errno.h>
#include <unistd.h>

void ferry_io_run(ferry_io *io)
{
    ssize_t moved = io->is_write ? pwrite(io->fd, io->buffer, io->length, (off_t)io->offset)
                                 : pread(io->fd, io->buffer, io->length, (off_t)io->offset);
    io->result = moved < 0 ? -errno : (int32_t)moved;
}
