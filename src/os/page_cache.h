/* Asking what the page cache holds, without making it read anything. */
#ifndef FERRY_OS_PAGE_CACHE_H
#define FERRY_OS_PAGE_CACHE_H

#include <stdbool.h>
#include <stdint.h>

/*
 * Whether it holds all of a non-empty range. The kernel answers truthfully only about files
 * that the process owns or may write; for others the answer here is no.
 */
bool ferry_page_cache_holds(int fd, bool is_owner, uint64_t begin, uint64_t end);

/* Open fd's file again, to go through the cache. Returns the descriptor or -errno. */
int ferry_page_cache_open(int fd, bool for_writing);

#endif
