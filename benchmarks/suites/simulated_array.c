/*
 * The engine's own cost, on a simulated array: drives that have a speed and a latency, but
 * move no data. One worker and the caller share one core. Usage: simulated_array DIRECTORY
 */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "engine/api/engine.h"
#include "engine/queue/schedule.h"
#include "os/descriptor.h"
#include "os/wait.h"

enum { DRIVES = 8, ROUNDS = 5, LATENCY_NS = 80000 };
#define DRIVE_BYTES_PER_NS 7.0
#define STRIPE (8 * FERRY_GIB)

/* A drive for each file. Each finishes its ios in order. */
static struct drive {
    int fd;
    double free_at_ns;
    ferry_link ios;
} drives[DRIVES];

typedef struct {
    ferry_link link;
    ferry_io *io;
    double due_ns;
} ticket;

struct ferry_queue {
    int wake_fd;
    ferry_link spare;
    ticket tickets[];
};

static double now_ns(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static int array_open(unsigned depth, int wake_fd, ferry_queue **out)
{
    ferry_queue *queue = *out = calloc(1, sizeof *queue + depth * sizeof(ticket));
    if (!queue)
        abort();
    queue->wake_fd = wake_fd;
    ferry_list_init(&queue->spare);
    for (unsigned i = 0; i < depth; i++)
        ferry_list_push_back(&queue->spare, &queue->tickets[i].link);
    return 0;
}

static int array_submit(ferry_queue *queue, ferry_io *const *ios, unsigned count)
{
    const double ready = now_ns(CLOCK_MONOTONIC) + LATENCY_NS;
    for (unsigned i = 0; i < count; i++) {
        struct drive *drive = drives;
        while (drive->fd != ios[i]->fd)
            drive++;
        drive->free_at_ns = (drive->free_at_ns > ready ? drive->free_at_ns : ready) +
                            ios[i]->length / DRIVE_BYTES_PER_NS;
        ticket *held = FERRY_OWNER(queue->spare.next, ticket, link);
        ferry_list_remove(&held->link);
        held->io = ios[i];
        held->due_ns = drive->free_at_ns;
        ferry_list_push_back(&drive->ios, &held->link);
    }
    return (int)count;
}

static int array_reap(ferry_queue *queue, ferry_io **done, int64_t timeout_ns)
{
    const double now = now_ns(CLOCK_MONOTONIC);
    double wait_ns = timeout_ns < 0 ? 1e9 : (double)timeout_ns;
    int count = 0;
    for (struct drive *drive = drives; drive < drives + DRIVES; drive++)
        FERRY_LIST_EACH (link, &drive->ios) {
            ticket *held = FERRY_OWNER(link, ticket, link);
            if (held->due_ns > now) {
                wait_ns = held->due_ns - now < wait_ns ? held->due_ns - now : wait_ns;
                break;
            }
            held->io->result = (int32_t)held->io->length;
            done[count++] = held->io;
            ferry_list_remove(link);
            ferry_list_push_back(&queue->spare, link);
        }
    if (!count)
        ferry_wake_fd_wait(queue->wake_fd, (int64_t)wait_ns);
    return count;
}

static void array_close(ferry_queue *queue)
{
    free(queue);
}

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    (void)fprintf(stderr, "cannot %s: %s\n", what, ferry_last_error()->message);
    exit(1);
}

/* A sparse, unnamed file, which the engine takes for a drive of its own. */
static ferry_file *add_drive(ferry_engine *engine, const char *directory, unsigned index)
{
    int fd = open(directory, O_TMPFILE | O_RDWR, 0600);
    require(fd >= 0 && ftruncate(fd, STRIPE) == 0, "make a file in the directory");
    ferry_file *file = NULL;
    require(ferry_file_open(engine, ferry_name_of_fd(fd).text, 0, &file) == 0, "open a file");
    close(fd);
    pthread_mutex_lock(&engine->lock);
    file->run_queue = ferry_schedule_run_queue(engine, index);
    pthread_mutex_unlock(&engine->lock);
    drives[index].fd = file->fd;
    ferry_list_init(&drives[index].ios);
    return file;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[ROUNDS])
{
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

int main(int argc, char **argv)
{
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    require(sched_setaffinity(0, sizeof one_core, &one_core) == 0, "keep to one core");

    static const ferry_backend array = {"array",    array_open,  array_submit,
                                        array_reap, array_close, array_close};
    static const ferry_backend *const only[] = {&array, NULL};
    const ferry_engine_options options = {.struct_size = sizeof options, .threads = 1};
    ferry_engine *engine = NULL;
    require(ferry_engine_create_on(only, &options, &engine) == 0, "start the engine");
    ferry_file *files[DRIVES];
    for (unsigned i = 0; i < DRIVES; i++)
        files[i] = add_drive(engine, argc > 1 ? argv[1] : ".", i);
    void *untouched = NULL;
    require(ferry_buffer_alloc(STRIPE, &untouched) == 0, "reserve addresses");

    double reached[ROUNDS], allowed[ROUNDS];
    for (unsigned round = 0; round < ROUNDS; round++) {
        const double start = now_ns(CLOCK_MONOTONIC), cpu = now_ns(CLOCK_PROCESS_CPUTIME_ID);
        ferry_request *requests[DRIVES];
        for (unsigned i = 0; i < DRIVES; i++)
            require(ferry_read(files[i], untouched, STRIPE, 0, &requests[i]) == 0, "submit");
        for (unsigned i = 0; i < DRIVES; i++) {
            require(ferry_request_wait(requests[i], FERRY_FOREVER) == 0, "read");
            ferry_request_free(requests[i]);
        }
        reached[round] = (double)(DRIVES * STRIPE) / (now_ns(CLOCK_MONOTONIC) - start);
        allowed[round] = (double)(DRIVES * STRIPE) / (now_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    }
    printf("| Simulated: %d drives of %.0f GB/s, one core | GB/s |\n| --- | --- |\n", DRIVES,
           DRIVE_BYTES_PER_NS);
    printf("| Reached | %.1f |\n| The engine's CPU time would allow | %.0f |\n", median(reached),
           median(allowed));

    for (unsigned i = 0; i < DRIVES; i++)
        ferry_file_free(files[i]);
    ferry_buffer_free(untouched, STRIPE);
    ferry_engine_free(engine);
    return 0;
}
