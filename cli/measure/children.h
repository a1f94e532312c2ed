/*
 * Child processes that succeed together or end together.
 *
 * When one fails or dies, the parent kills the rest, so nobody waits for it at a barrier.
 * When the parent dies, however it does, the kernel kills them all.
 */
#ifndef CLI_MEASURE_CHILDREN_H
#define CLI_MEASURE_CHILDREN_H

#include <stddef.h>

typedef struct children_spec {
    unsigned processes;
    /** Runs in each child. Returning means success. */
    void (*work)(void *context, unsigned process);
    /** Runs in the parent, at the start and about ten times a second. */
    void (*show_progress)(void *context);
    void *context;
} children_spec;

/**
 * Run the children and return an exit status, having complained of the first failure.
 *
 * On SIGINT or SIGTERM it ends the children, then the program, by that signal.
 * The caller must have no other threads.
 */
int children_run(const children_spec *spec);

/** Zeroed memory that later children share. Release with munmap(). NULL, having complained. */
void *children_share(size_t size);

/** From any thread of a child: fail them all with this message. */
__attribute__((format(printf, 1, 2))) _Noreturn void child_fail(const char *format, ...);

#endif
