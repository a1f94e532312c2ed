#include "queue.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SECOND_NS INT64_C(1000000000)

/* Streams are never freed, so that the use of a destroyed one can be told. */
static CUstream streams, busy_streams;
static pthread_cond_t work_added = PTHREAD_COND_INITIALIZER, work_done = PTHREAD_COND_INITIALIZER;
static uint64_t last_number, resumed_through;
static int64_t link_free_ns[MOST_DEVICES];

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

CUstream new_stream(int device, bool is_blocking)
{
    CUstream stream = must_allocate(sizeof *stream);
    *stream = (struct CUstream_st){.next = streams, .device = device, .is_blocking = is_blocking};
    return streams = stream;
}

CUstream find_stream(CUstream handle, int device)
{
    static CUstream legacy[MOST_DEVICES];
    static _Thread_local CUstream per_thread[MOST_DEVICES];
    if ((uintptr_t)handle <= NV_CU_STREAM_PER_THREAD) {
        const bool is_legacy = (uintptr_t)handle <= NV_CU_STREAM_LEGACY;
        CUstream *implicit = is_legacy ? &legacy[device] : &per_thread[device];
        if (!*implicit)
            *implicit = new_stream(device, true);
        (*implicit)->is_legacy = is_legacy;
        return *implicit;
    }
    for (CUstream each = streams; each; each = each->next)
        if (each == handle)
            return each->is_destroyed ? NULL : each;
    return NULL;
}

/* The legacy stream and its context's blocking streams wait for each other's earlier work. */
static bool can_run(CUstream stream)
{
    for (CUstream other = busy_streams; other && stream->is_blocking; other = other->next_busy)
        if (other->device == stream->device && other->is_blocking &&
            (other->is_legacy || stream->is_legacy) && other->first->number < stream->first->number)
            return false;
    return !stream->first->stalls || stream->first->number <= resumed_through;
}

static int64_t end_ns(CUstream stream)
{
    const work *next = stream->first;
    if (!next->is_transfer || !machine.bytes_per_s)
        return next->ready_ns;
    const int64_t free_ns = link_free_ns[stream->device];
    const double seconds = (double)(next->width * next->height) / (double)machine.bytes_per_s;
    return (free_ns > next->ready_ns ? free_ns : next->ready_ns) + (int64_t)(seconds * SECOND_NS);
}

static CUstream choose_stream(void)
{
    CUstream best = NULL;
    for (CUstream each = busy_streams; each; each = each->next_busy)
        if (can_run(each) && (!best || each->first->ready_ns < best->first->ready_ns))
            best = each;
    return best;
}

static void retire_first(CUstream stream)
{
    work *done = stream->first;
    if (done->event && done->event->awaited == done->number)
        done->event->awaited = 0;
    for (int i = 0; i < 2; i++)
        if (done->used[i])
            done->used[i]->users--;
    machine.queued_copies -= done->is_transfer;
    stream->first = done->next;
    free(done);
    if (!stream->first) {
        CUstream *link = &busy_streams;
        while (*link != stream)
            link = &(*link)->next_busy;
        *link = stream->next_busy;
    }
    pthread_cond_broadcast(&work_done);
}

/* All of a copy's bytes are read and written at the last moment. */
static void run_first(CUstream stream)
{
    const work *next = stream->first;
    machine.is_ruined[stream->device] |= next->fails;
    if (next->height && !machine.is_ruined[stream->device]) {
        const bool corrupts = machine.corrupts && next->is_transfer;
        pthread_mutex_unlock(&machine.lock);
        for (size_t row = 0; row < next->height; row++)
            memcpy(next->to + row * next->to_pitch, next->from + row * next->from_pitch,
                   next->width);
        if (corrupts)
            next->to[0] ^= 1;
        pthread_mutex_lock(&machine.lock);
    }
    retire_first(stream);
}

static void *play_gpus(void *unused)
{
    pthread_mutex_lock(&machine.lock);
    for (;;) {
        CUstream stream = choose_stream();
        const int64_t due_ns = stream ? end_ns(stream) : 0;
        if (!stream) {
            pthread_cond_wait(&work_added, &machine.lock);
        } else if (due_ns > now_ns()) {
            const struct timespec due = {due_ns / SECOND_NS, due_ns % SECOND_NS};
            pthread_cond_timedwait(&work_added, &machine.lock, &due);
        } else {
            if (stream->first->is_transfer)
                link_free_ns[stream->device] = due_ns;
            run_first(stream);
        }
    }
    return unused;
}

static void start_gpus(void)
{
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    pthread_t thread;
    if (pthread_create(&thread, NULL, play_gpus, NULL) != 0)
        abort();
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

uint64_t enqueue(CUstream stream, work fields)
{
    if (last_number == 0)
        start_gpus();
    work *added = must_allocate(sizeof *added);
    *added = fields;
    added->number = ++last_number;
    /* Uneven delays, so that streams overtake each other. */
    const int64_t thousandths = 1000 + (int64_t)(added->number * 617 % 1000);
    added->ready_ns = added->height ? now_ns() + machine.latency_us * thousandths : 0;
    for (int i = 0; i < 2; i++)
        if (added->used[i])
            added->used[i]->users++;
    machine.queued_copies += added->is_transfer;
    if (machine.queued_copies > machine.peak_queued_copies)
        machine.peak_queued_copies = machine.queued_copies;

    if (stream->first) {
        stream->last->next = added;
    } else {
        stream->first = added;
        stream->next_busy = busy_streams;
        busy_streams = stream;
        pthread_cond_signal(&work_added);
    }
    stream->last = added;
    return added->number;
}

void await_stream(CUstream stream)
{
    const uint64_t marker = enqueue(stream, (work){0});
    while (stream->first && stream->first->number <= marker)
        pthread_cond_wait(&work_done, &machine.lock);
}

void *fake_gpu_stream(int device)
{
    LOCKED;
    return new_stream(device, false);
}

void fake_gpu_launch_copy(void *stream, void *to, const void *from, size_t size)
{
    work kernel = {
        .to = fake_gpu_peek(to), .from = fake_gpu_peek(from), .width = size, .height = 1};
    LOCKED;
    enqueue(find_stream(stream, fake_region_at(to)->device), kernel);
}

void fake_gpu_stall(int device, void *stream)
{
    LOCKED;
    enqueue(find_stream(stream, device), (work){.stalls = true});
}

void fake_gpu_resume(void)
{
    LOCKED;
    resumed_through = last_number;
    pthread_cond_signal(&work_added);
}

void fake_gpu_synchronize(int device, void *stream)
{
    LOCKED;
    await_stream(find_stream(stream, device));
}
