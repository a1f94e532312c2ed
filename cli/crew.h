/*
 * Worker processes that succeed together or end together.
 *
 * When one fails or dies, the parent kills the rest, so nobody waits for it at a barrier.
 * When the parent dies, however it does, the kernel kills them all.
 */
#ifndef CLI_CREW_H
#define CLI_CREW_H

typedef struct crew_job {
    unsigned processes;
    /** Runs in each worker. Returning means success. */
    void (*work)(void *context, unsigned process);
    /** Runs in the parent, at the start and about ten times a second. */
    void (*show_progress)(void *context);
    void *context;
} crew_job;

/**
 * Run the job and return an exit status, having complained of the first failure.
 *
 * On SIGINT or SIGTERM it ends the workers, then the program, by that signal.
 * The caller must have no other threads.
 */
int crew_run(const crew_job *job);

/** From any thread of a worker: fail the job with this message. */
__attribute__((format(printf, 1, 2))) _Noreturn void crew_fail(const char *format, ...);

#endif
