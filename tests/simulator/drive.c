#include "drive.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "chance.h"
#include "engine/api/engine.h"
#include "os/wait.h"
#include "support/wrap.h"
#include "turns.h"

enum { MOST_HELD = 256, MOST_DESCRIPTORS = 1024, SECTOR = 512, CACHESTAT = 451 };

struct ferry_queue {
    int wake_fd;
    unsigned room;
};

typedef struct held_io {
    ferry_queue *queue;
    ferry_io *io;
    int64_t due_ns;
} held_io;

static struct {
    uint64_t failure_odds; /* 0 for never. */
    uint64_t hiccup_odds;
    uint64_t longest_delay_ns;
    uint32_t alignment;
    bool is_shared_by_hosts; /* Each handle is then on its own, and no lock reaches another. */
    bool takes_any_range;
    bool has_failed;
    held_io held[MOST_HELD];
    unsigned held_count;
    bool is_direct[MOST_DESCRIPTORS];
} drive;

/* Runs use one named file at a time, so the latest sync of each kind is all that counts. */
static struct {
    ino_t inode, named_inode;
    char *data;
    size_t size;
    const char *path;
} synced;

static bool fails(void)
{
    const bool is_failure = drive.failure_odds && one_in(drive.failure_odds);
    drive.has_failed |= is_failure;
    return is_failure;
}

/* ---- The backend ---- */

static int open_queue(unsigned depth, int wake_fd, ferry_queue **queue)
{
    *queue = malloc(sizeof **queue);
    require(*queue, "out of memory");
    **queue = (ferry_queue){wake_fd, depth};
    return 0;
}

static bool is_misaligned(const ferry_io *io)
{
    return drive.is_direct[io->fd] &&
           ((uintptr_t)io->buffer | io->offset | io->length) % drive.alignment;
}

static int submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    if (one_in(drive.hiccup_odds))
        return one_in(2) ? -EAGAIN : 0;
    if (one_in(4) && fails())
        return -EIO;
    if (one_in(drive.hiccup_odds))
        count = 1 + (unsigned)below(count);
    require(count <= queue->room, "a queue was overfilled");
    queue->room -= count;
    for (unsigned i = 0; i < count; i++) {
        const ferry_io *io = ios[i];
        require(!is_misaligned(io) ||
                    (drive.is_shared_by_hosts && io->is_write && io->length < FERRY_UNIT),
                "a direct request is not aligned");
        const int64_t due_ns = turns_now_ns() + (int64_t)below(drive.longest_delay_ns);
        drive.held[drive.held_count++] = (held_io){queue, ios[i], due_ns};
    }
    return (int)count;
}

static void run_part(ferry_io *io, uint64_t length)
{
    ferry_io part = *io;
    part.length = (uint32_t)length;
    ferry_io_run(&part);
    io->result = part.result;
}

/* Bytes move only now, so memory that is reused too soon shows. */
static void complete(ferry_io *io)
{
    const uint64_t some_sectors = ferry_align_down(below(io->length), SECTOR);
    if (is_misaligned(io) && !drive.takes_any_range) {
        io->result = -EINVAL;
    } else if (fails()) {
        if (io->is_write)
            run_part(io, some_sectors);
        else
            memset(io->buffer, 0xEE, io->length);
        io->result = io->is_write && one_in(2) ? -ENOSPC : -EIO;
    } else if (one_in(drive.hiccup_odds)) {
        io->result = one_in(2) ? -EINTR : -EAGAIN;
    } else if (one_in(drive.hiccup_odds)) {
        run_part(io, drive.is_direct[io->fd] ? some_sectors : below(io->length));
    } else {
        run_part(io, io->length);
    }
}

/* done may be NULL to drop them all. *next_ns is when the first of the others is due. */
static int collect(ferry_queue *queue, ferry_io **done, int64_t *next_ns)
{
    int count = 0;
    *next_ns = INT64_MAX;
    for (unsigned i = drive.held_count; i-- > 0;) {
        const held_io each = drive.held[i];
        if (each.queue != queue)
            continue;
        if (done && each.due_ns > turns_now_ns()) {
            *next_ns = each.due_ns < *next_ns ? each.due_ns : *next_ns;
            continue;
        }
        drive.held[i] = drive.held[--drive.held_count];
        queue->room++;
        if (done)
            complete(done[count++] = each.io);
    }
    return count;
}

static int reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    if (one_in(8) && fails())
        return -EIO;
    int64_t next_ns;
    const int count = collect(queue, done, &next_ns);
    if (count || !timeout_ns)
        return count;
    const int64_t delay_ns = next_ns - turns_now_ns();
    ferry_wake_fd_wait(queue->wake_fd,
                       timeout_ns > 0 && timeout_ns < delay_ns ? timeout_ns : delay_ns);
    return collect(queue, done, &next_ns);
}

static void close_queue(ferry_queue *queue)
{
    int64_t next_ns;
    collect(queue, NULL, &next_ns);
    free(queue);
}

ferry_engine *drive_start(void)
{
    static const ferry_backend simulated = {"simulated", open_queue,  submit,
                                            reap,        close_queue, close_queue};
    static const ferry_backend *const only[] = {&simulated, NULL};
    memset(&drive, 0, sizeof drive);
    drive.failure_odds = (uint64_t[]){0, 0, 400, 40}[below(4)];
    drive.hiccup_odds = one_in(2) ? 6 : 1000;
    drive.longest_delay_ns = one_in(2) ? 5000 : 2000000;
    drive.alignment = one_in(2) ? SECTOR : FERRY_UNIT;
    drive.is_shared_by_hosts = one_in(4);
    drive.takes_any_range = one_in(2);

    ferry_engine_options options = {.struct_size = sizeof options};
    options.threads = 1 + (uint32_t)below(3);
    options.queue_depth = 1U << below(6);
    options.block_size = (uint64_t[]){8, 60, 0}[below(3)] * FERRY_KIB;
    options.staging_bytes = (uint64_t[]){48, 256, 1024}[below(3)] * FERRY_KIB;
    options.direct = (ferry_switch)below(3);
    options.single_submit = (ferry_switch)below(3);
    options.overlap_events = (ferry_switch)below(3);
    ferry_engine *engine;
    const int rc = ferry_engine_create_on(only, &options, &engine);
    require(rc == 0, "no engine starts");
    return engine;
}

void drive_end(ferry_engine *engine)
{
    require(!drive.held_count, "requests are still on the drive");
    ferry_engine_free(engine);
    free(synced.data);
    memset(&synced, 0, sizeof synced);
}

bool drive_has_failed(void)
{
    return drive.has_failed;
}

void drive_stop_failing(void)
{
    drive.failure_odds = 0;
}

bool drive_is_using(const void *data, size_t size)
{
    for (unsigned i = 0; i < drive.held_count; i++)
        if ((uintptr_t)drive.held[i].io->buffer - (uintptr_t)data < size)
            return true;
    return false;
}

/* ---- What has been synced ---- */

static char *contents(int fd, size_t *size, ino_t *inode)
{
    struct stat status;
    require(fstat(fd, &status) == 0, "a file is missing");
    *size = (size_t)status.st_size;
    *inode = status.st_ino;
    char *data = malloc(*size + 1);
    require(data && pread(fd, data, *size, 0) == status.st_size, "a file can't be read");
    return data;
}

static char *contents_at(const char *path, size_t *size, ino_t *inode)
{
    const int fd = open(path, O_RDONLY);
    char *data = contents(fd, size, inode);
    close(fd);
    return data;
}

char *drive_get(const char *path, size_t *size)
{
    ino_t inode;
    return contents_at(path, size, &inode);
}

void drive_put(const char *path, const void *data, size_t size)
{
    const int fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    require(write(fd, data, size) == (ssize_t)size, "a file can't be made");
    synced.data = contents(fd, &synced.size, &synced.inode);
    synced.named_inode = synced.inode;
    synced.path = path;
    close(fd);
}

static bool data_is_synced(const char *path)
{
    size_t size;
    ino_t inode;
    char *data = contents_at(path, &size, &inode);
    const bool is_same =
        inode == synced.inode && size == synced.size && memcmp(data, synced.data, size) == 0;
    free(data);
    return is_same;
}

bool drive_is_durable(const char *path)
{
    return data_is_synced(path) && synced.named_inode == synced.inode;
}

WRAP(int, fsync, int fd)
{
    struct stat status;
    require(fstat(fd, &status) == 0, "a closed descriptor was synced");
    if (fails()) {
        errno = EIO;
        return -1;
    }
    if (S_ISREG(status.st_mode)) {
        free(synced.data);
        synced.data = contents(fd, &synced.size, &synced.inode);
    } else if (synced.path && stat(synced.path, &status) == 0) {
        synced.named_inode = status.st_ino;
    }
    turns_sleep((int64_t)below(drive.longest_delay_ns));
    return 0;
}

WRAP(int, renameat, int from_directory, const char *from, int to_directory, const char *to)
{
    require(data_is_synced(from), "a power cut could keep the new name and lose its data");
    return __real_renameat(from_directory, from, to_directory, to);
}

/* ---- Direct I/O and the page cache, whatever the real file system has ---- */

WRAP(int, statx, int fd, const char *path, int flags, unsigned mask, struct statx *found)
{
    enum { ALIGNMENTS_AT = 0x98 };
    (void)fd;
    (void)path;
    (void)flags;
    found->stx_mask = mask;
    memcpy((char *)found + ALIGNMENTS_AT, (uint32_t[]){drive.alignment, drive.alignment}, 8);
    return 0;
}

WRAP(int, fstatfs, int fd, struct statfs *found)
{
    const int rc = __real_fstatfs(fd, found);
    found->f_type = drive.is_shared_by_hosts ? NFS_SUPER_MAGIC : EXT4_SUPER_MAGIC;
    return rc;
}

WRAP(int, fcntl, int fd, int command, ...)
{
    TAKE_WORDS(words, 1, command);
    if (command == F_OFD_SETLK && drive.is_shared_by_hosts)
        return 0;
    if (command != F_SETFL)
        return __real_fcntl(fd, command, words[0]);
    drive.is_direct[fd] = words[0] & O_DIRECT;
    return 0;
}

WRAP(int, close, int fd)
{
    for (unsigned i = 0; i < drive.held_count; i++)
        require(drive.held[i].io->fd != fd, "a file was closed under a request");
    drive.is_direct[fd] = false;
    return __real_close(fd);
}

WRAP(ssize_t, preadv2, int fd, const struct iovec *into, int count, off_t offset, int flags)
{
    (void)flags;
    errno = EAGAIN;
    return one_in(5) ? -1 : __real_preadv2(fd, into, count, offset, 0);
}

WRAP(long, syscall, long number, ...)
{
    TAKE_WORDS(words, 6, number);
    long result;
    if (number == SYS_futex && turns_futex(words, &result))
        return result;
    if (number == CACHESTAT) {
        *(uint64_t *)words[2] = one_in(3) ? UINT64_MAX : 0;
        return 0;
    }
    return __real_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
