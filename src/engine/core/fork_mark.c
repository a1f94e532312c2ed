#include "engine/core/fork_mark.h"

_Atomic bool ferry_fork_moves_pages;

static _Atomic unsigned fork_edges; /* Odd while a fork is under way. */

void ferry_fork_note_edge(void)
{
    fork_edges++;
}

unsigned ferry_fork_mark(void)
{
    return fork_edges;
}

bool ferry_fork_may_have_moved_pages(unsigned mark)
{
    return ferry_fork_moves_pages && (mark % 2 || mark != fork_edges);
}
