#include "measure/children.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/complain.h"
#include "common/progress.h"

enum { PROGRESS_INTERVAL_NS = 100 * 1000 * 1000, STATUS_SIGNAL_BASE = 128 };

/* In shared memory. Children print nothing, so that many failing at once make one line. */
typedef struct child {
    pid_t pid; /* 0 unless it is yet to be reaped. */
    char failure[COMPLAINT_BYTES];
} child;

static child *this_child;

void child_fail(const char *format, ...)
{
    static pthread_mutex_t first_to_fail = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&first_to_fail);

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(this_child->failure, sizeof this_child->failure, format, arguments);
    va_end(arguments);
    _exit(STATUS_FAILED);
}

static int start_children(const children_spec *spec, child *children, const sigset_t *usual_mask)
{
    pid_t parent = getpid();
    fflush(NULL);
    for (unsigned process = 0; process < spec->processes; process++) {
        pid_t pid = fork();
        if (pid < 0)
            return complain(STATUS_FAILED, "cannot start process %u of %u: %s", process + 1,
                            spec->processes, strerror(errno));
        if (pid == 0) {
            this_child = &children[process];
            if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)
                child_fail("cannot tie a worker's life to its parent's");
            pthread_sigmask(SIG_SETMASK, usual_mask, NULL);
            spec->work(spec->context, process);
            exit(STATUS_OK);
        }
        children[process].pid = pid;
    }
    return STATUS_OK;
}

static int explain_end(const child *ended, int wait_status)
{
    progress_clear();
    if (ended->failure[0])
        return complain(STATUS_FAILED, "%s", ended->failure);
    if (WIFSIGNALED(wait_status))
        return complain(STATUS_FAILED, "worker process %d died of signal %d (%s)", ended->pid,
                        WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    return complain(STATUS_FAILED, "worker process %d exited with status %d", ended->pid,
                    WEXITSTATUS(wait_status));
}

static int reap_ended(const children_spec *spec, child *children, unsigned *running)
{
    int status = STATUS_OK;
    for (child *each = children; each < children + spec->processes && status == STATUS_OK; each++) {
        int wait_status = 0;
        if (each->pid == 0 || waitpid(each->pid, &wait_status, WNOHANG) != each->pid)
            continue;
        if (wait_status != 0)
            status = explain_end(each, wait_status);
        each->pid = 0;
        --*running;
    }
    return status;
}

/* Returns an exit status, or STATUS_SIGNAL_BASE plus the signal that asked to stop. */
static int supervise(const children_spec *spec, child *children, const sigset_t *awaited)
{
    const struct timespec interval = {.tv_nsec = PROGRESS_INTERVAL_NS};
    unsigned running = spec->processes;
    int status = STATUS_OK;
    while (running > 0 && status == STATUS_OK) {
        spec->show_progress(spec->context);
        /* Lower numbers come first: Ctrl-C is seen before the deaths that it causes. */
        int arrived = sigtimedwait(awaited, NULL, &interval);
        if (arrived == SIGCHLD)
            status = reap_ended(spec, children, &running);
        else if (arrived > 0)
            status = STATUS_SIGNAL_BASE + arrived;
    }
    progress_clear();
    return status;
}

static void end_children(const children_spec *spec, const child *children)
{
    for (unsigned process = 0; process < spec->processes; process++)
        if (children[process].pid)
            kill(children[process].pid, SIGKILL);
    for (unsigned process = 0; process < spec->processes; process++)
        if (children[process].pid)
            waitpid(children[process].pid, NULL, 0);
}

/* A shell stops its own loop or script only if the program really died of the signal. */
static _Noreturn void die_of(int signal_number)
{
    signal(signal_number, SIG_DFL);
    raise(signal_number);
    _exit(STATUS_SIGNAL_BASE + signal_number); /* A container's first process survives that. */
}

void *children_share(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED)
        return memory;
    complain(STATUS_FAILED, "cannot share %zu bytes with the workers: %s", size, strerror(errno));
    return NULL;
}

int children_run(const children_spec *spec)
{
    size_t children_bytes = spec->processes * sizeof(child);
    child *children = children_share(children_bytes);
    if (!children)
        return STATUS_FAILED;

    sigset_t awaited;
    sigset_t usual_mask;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGINT);
    sigaddset(&awaited, SIGTERM);
    sigaddset(&awaited, SIGCHLD);
    signal(SIGCHLD, SIG_DFL); /* An inherited SIG_IGN would hide how workers end. */
    pthread_sigmask(SIG_BLOCK, &awaited, &usual_mask);

    int status = start_children(spec, children, &usual_mask);
    if (status == STATUS_OK)
        status = supervise(spec, children, &awaited);
    end_children(spec, children);

    pthread_sigmask(SIG_SETMASK, &usual_mask, NULL);
    munmap(children, children_bytes);
    if (status > STATUS_SIGNAL_BASE)
        die_of(status - STATUS_SIGNAL_BASE);
    return status;
}
