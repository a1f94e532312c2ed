/* An open file, and the requests that have not finished on it. */
#ifndef FERRY_ENGINE_CORE_FILE_H
#define FERRY_ENGINE_CORE_FILE_H

#include "base/error.h"
#include "engine/core/engine.h"
#include "gpu/gds.h"
#include "os/direct.h"
#include "os/page_cache.h"
#include "os/replace.h"
#include "plan/plan.h"

/* The most bytes in a request that counts as a small read. */
#define FERRY_SMALL_READ (2 * FERRY_MIB)

enum { FERRY_FD_NOT_OPENED_YET = -1, FERRY_FD_UNAVAILABLE = -2 };

typedef enum ferry_file_state {
    FERRY_FILE_OPEN,
    FERRY_FILE_CLOSING,
    FERRY_FILE_CLOSED,
    FERRY_FILE_INHERITED /* Open for writing in the parent of this forked process. */
} ferry_file_state;

struct ferry_file {
    /* Fixed once opened. */
    ferry_engine *engine;
    ferry_run_queue *run_queue;
    int fd;
    dev_t device;
    ino_t inode;
    bool is_writable;
    bool is_private;  /* A replacement: nobody else can see it, so its size is set at the end. */
    bool is_in_order; /* One write at a time, each as it is, and the size is never set. */
    bool is_durable;
    bool caches_small_reads; /* Even those that miss. */
    bool has_locks;          /* That reach every writer. */
    ferry_page_cache cache;
    ferry_direct_rules direct_rules;
    ferry_geometry geometry;
    ferry_replacement replacement;
    ferry_gds_file gds;

    _Atomic bool is_direct;      /* Turned off if the file system refuses after all. */
    _Atomic bool prefers_cache;  /* Until the first write, to keep the two ways apart. */
    _Atomic bool refuses_exact;  /* Direct writes of part of a unit, that is. */
    _Atomic bool is_superseded;  /* By a later save, or from the start: its writes are dropped. */
    _Atomic int cached_fd;       /* Opened on first need. */
    _Atomic uint64_t known_size; /* It is at least this long; exact, for a private file. */
    _Atomic uint64_t allocated;  /* How long a private file is on disk. */

    /* Guarded by the engine's lock. */
    ferry_link membership;
    ferry_link in_emptying;
    ferry_file_state state;
    ferry_link requests;             /* Unfinished, in the order submitted. */
    ferry_link *admitted_end;        /* The first of them that has not been admitted. */
    unsigned admitted_count;         /* How many have been. */
    unsigned admitted_writes;        /* How many of those write. */
    uint64_t last_sequence;          /* Of the latest request. */
    uint64_t awaited;                /* The earliest request that anyone is draining to. */
    uint64_t written_end;            /* Of all writes submitted. */
    ferry_link claims;               /* Locks held by this handle's jobs. */
    ferry_link unreported;           /* Failed writes, each holding a reference. */
    ferry_sticky_error sticky_error; /* Nothing can make it good: every sync and close says so. */
    unsigned size_queries;           /* Calls that are using the descriptor outside the lock. */
    bool is_syncing;
    bool name_needs_sync;

    char path[];
};

/* With the engine locked: 0 if the file takes requests, and otherwise why not. */
int ferry_file_require_open(const ferry_file *file);

/* With the engine locked: drop the failed writes that were still to be reported. */
void ferry_file_forget_failures(ferry_file *file);

/* A descriptor that goes through the page cache, or a negative number. */
int ferry_file_cached_fd(ferry_file *file);

/* Close every descriptor without checking, and drop an unpublished replacement. */
void ferry_file_release_descriptors(ferry_file *file);

#endif
