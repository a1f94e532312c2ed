/* Asking what the page cache holds, and going through it. */
#ifndef FERRY_OS_PAGE_CACHE_H
#define FERRY_OS_PAGE_CACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* What decides how the cache can be asked about one open file. */
typedef struct ferry_page_cache {
    bool is_owner;
    bool is_local;
    bool is_overlay;
    _Atomic int unsampled; /* How many more questions get a no, after a sample has missed. */
} ferry_page_cache;

void ferry_page_cache_init(ferry_page_cache *cache, int fd, uid_t owner);

/*
 * Whether it holds all of a non-empty range. The kernel tells only those who own a file or may
 * write it. For others the answer is a guess from two pages, one of which may get read.
 */
bool ferry_page_cache_holds(ferry_page_cache *cache, int fd, uint64_t begin, uint64_t end);

/*
 * Try to read a non-empty range into it, and wait. A mapping gets huge pages, where a read gets
 * small ones that take many times the CPU to add. A failure is left for that read to meet.
 */
void ferry_page_cache_fill(int fd, uint64_t begin, uint64_t end);

/*
 * Fault in a range of a file's mapping. False where a touch would raise SIGBUS, and before
 * Linux 5.14.
 */
bool ferry_page_cache_populate(const void *start, size_t size);

/* Open fd's file again, to go through the cache. Returns the descriptor or -errno. */
int ferry_page_cache_open(int fd, bool for_writing);

#endif
