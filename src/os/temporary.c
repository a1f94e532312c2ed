#include "os/temporary.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "os/descriptor.h"
#include "tensorferry.h"

#define PREFIX ".tensorferry-"
enum { ABANDONED_AFTER_S = 3600, ENTRIES_PER_SAVE = 256, MOST_PAUSES = 12 };

typedef struct owner {
    uint64_t host;
    uint64_t scope; /* The boot and namespace in which pid has a meaning, or 0 if unknown. */
    uint64_t pid;
    uint64_t start; /* Tells it from a later process with that pid. */
} owner;

static bool read_text(const char *path, char *text, size_t size)
{
    const int fd = FERRY_SYSCALL(open(path, O_RDONLY | O_CLOEXEC));
    const int length = fd < 0 ? fd : FERRY_SYSCALL(read(fd, text, size - 1));
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

/* Fills pid and start from a stat file of /proc. Returns the state's letter, or 0. */
static char read_process(const char *path, owner *process)
{
    enum { FIELDS_UP_TO_START = 20 };
    char text[1024];
    const char *after_name = read_text(path, text, sizeof text) ? strrchr(text, ')') : NULL;
    const char *field = after_name;
    for (int i = 0; field && i < FIELDS_UP_TO_START; i++)
        field = strchr(field + 1, ' ');
    if (!field)
        return 0;
    process->pid = strtoull(text, NULL, 10);
    process->start = strtoull(field, NULL, 10);
    return after_name[2];
}

static owner this_process(void)
{
    struct utsname system = {0};
    (void)uname(&system);
    owner self = {.host = ferry_crc32(0, system.nodename, strlen(system.nodename))};
    char boot[64];
    struct stat space;
    if (read_process("/proc/self/stat", &self) && self.pid == (uint64_t)getpid() &&
        read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot) &&
        stat("/proc/self/ns/pid", &space) == 0)
        self.scope = (uint64_t)ferry_crc32(0, boot, strlen(boot)) << 32 ^ space.st_ino;
    self.pid = (uint64_t)getpid();
    return self;
}

ferry_temporary ferry_temporary_name(void)
{
    static _Atomic uint32_t count;
    const owner self = this_process();
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    ferry_temporary name;
    (void)snprintf(name.text, sizeof name.text,
                   PREFIX "%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx32
                          ".tmp",
                   self.host, self.scope, self.pid, self.start,
                   (uint64_t)now.tv_sec << 30 | (uint64_t)now.tv_nsec, count++);
    return name;
}

static bool parse_name(const char *name, owner *found)
{
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
        return false;
    uint64_t fields[6];
    const char *at = name + strlen(PREFIX) - 1;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        char *end;
        if (*at != '-')
            return false;
        fields[i] = strtoull(at + 1, &end, 16);
        at = end;
    }
    *found = (owner){fields[0], fields[1], fields[2], fields[3]};
    return strcmp(at, ".tmp") == 0 && found->pid > 0 && found->pid <= INT32_MAX;
}

int ferry_temporary_create(int directory, mode_t mode, ferry_temporary *name)
{
    const ferry_temporary fresh = ferry_temporary_name();
    const int fd =
        FERRY_SYSCALL(openat(directory, fresh.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (fd >= 0)
        *name = fresh;
    return fd;
}

int ferry_is_named(int fd, int directory, const char *name)
{
    struct stat opened, named;
    if (fstat(fd, &opened) < 0 || fstatat(directory, name, &named, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -errno;
    return opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/* Returns the descriptor that holds the lock, or -1. */
static int open_and_lock(int directory, const char *name)
{
    int flags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    int fd = openat(directory, name, O_RDWR | flags); /* NFS locks need write access. */
    if (fd < 0)
        fd = openat(directory, name, O_RDONLY | flags);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0)
        return fd;
    close(fd);
    return -1;
}

bool ferry_remove_unless_locked(int directory, const char *name)
{
    const int fd = open_and_lock(directory, name);
    if (fd < 0)
        return false;
    bool removed = ferry_is_named(fd, directory, name) > 0 && unlinkat(directory, name, 0) == 0;
    close(fd);
    return removed;
}

static bool has_ended(const owner *process)
{
    if (kill((pid_t)process->pid, 0) < 0 && errno == ESRCH)
        return true;
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/%" PRIu64 "/stat", process->pid);
    owner now;
    const char state = read_process(path, &now);
    return state && (state == 'Z' || now.start != process->start);
}

/* For a file from before a reboot, or from another container: its process can't be asked. */
static bool is_abandoned(int directory, const char *name)
{
    struct stat status;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) < 0 ||
        now.tv_sec - status.st_mtime <= ABANDONED_AFTER_S)
        return false;
    const int fd = open_and_lock(directory, name);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

/* Returns how many entries the directory has. */
static uint64_t sweep(int directory)
{
    const int fd = FERRY_SYSCALL(openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        if (fd >= 0)
            close(fd);
        return 0;
    }
    const owner self = this_process();
    uint64_t entries = 0;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own */
    for (const struct dirent *entry; (entry = readdir(listing)); entries++) {
        owner maker;
        if (!parse_name(entry->d_name, &maker) || maker.host != self.host)
            continue;
        const bool is_dead = self.scope && maker.scope == self.scope
                                 ? has_ended(&maker)
                                 : is_abandoned(directory, entry->d_name);
        if (is_dead && unlinkat(directory, entry->d_name, 0) < 0)
            (void)unlinkat(directory, entry->d_name, AT_REMOVEDIR);
    }
    closedir(listing);
    return entries;
}

void ferry_temporary_remove_leftovers(int directory)
{
    /* A large directory is listed only now and then, or filling it would take quadratic time. */
    static _Thread_local struct {
        dev_t device;
        ino_t inode;
        uint64_t saves_to_skip;
    } latest;
    struct stat status;
    if (fstat(directory, &status) < 0)
        return;
    if (latest.saves_to_skip && latest.device == status.st_dev && latest.inode == status.st_ino) {
        latest.saves_to_skip--;
        return;
    }
    latest.device = status.st_dev;
    latest.inode = status.st_ino;
    latest.saves_to_skip = sweep(directory) / ENTRIES_PER_SAVE;
}

bool ferry_is_refusal(int rc)
{
    return rc == -ENOSYS || rc == -EOPNOTSUPP || rc == -EPERM || rc == -EACCES || rc == -EROFS ||
           rc == -EINVAL || rc == -EXDEV || rc == -EEXIST || rc == -ENOTEMPTY || rc == -EBUSY ||
           rc == -ETXTBSY;
}

/* Twice as long each time, and 0.4 s in all. Returns false when that is used up. */
static bool pause_again(unsigned *pauses)
{
    if (*pauses == MOST_PAUSES)
        return false;
    const struct timespec length = {.tv_nsec = 100000L << (*pauses)++};
    (void)ppoll(NULL, 0, &length, NULL);
    return true;
}

int ferry_rename_closed(int directory, const char *from, const char *to, int while_open)
{
    int rc;
    unsigned pauses = 0;
    do
        rc = FERRY_SYSCALL(renameat(directory, from, directory, to));
    while (rc < 0 && rc == while_open && pause_again(&pauses));
    return rc;
}

int ferry_temporary_remove(int directory, const char *name, int flags)
{
    int rc;
    unsigned pauses = 0;
    do
        rc = FERRY_SYSCALL(unlinkat(directory, name, flags));
    while (rc < 0 && rc != -ENOENT && pause_again(&pauses));
    return rc == -ENOENT ? 0 : rc;
}
