/* Noticing a fork that came during a read. */
#ifndef FERRY_ENGINE_CORE_FORK_MARK_H
#define FERRY_ENGINE_CORE_FORK_MARK_H

#include <stdbool.h>

/*
 * Before Linux 6.5, a fork during a direct read can leave the data in the child's copy of a
 * page. Take a mark before such a read, and ask afterwards whether to trust it.
 */
unsigned ferry_fork_mark(void);
bool ferry_fork_may_have_moved_pages(unsigned mark);

/* Set from the kernel's version when the first engine starts. */
extern _Atomic bool ferry_fork_moves_pages;

/* Call it just before each fork, and just after. */
void ferry_fork_note_edge(void);

#endif
