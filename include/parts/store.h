/* Part of tensorferry.h. */

/* ---- The swap store ---------------------------------------------------------------- */

/*
 * A store keeps keyed values on disk for as long as it lives. Its files have no names, so
 * stores never meet and a killed process leaves nothing behind. A key is any bytes.
 * In a forked child a store gives -EBADF, and can only be closed and freed.
 */
typedef struct ferry_store ferry_store;

#define FERRY_MAX_DIRECTORIES 64
#define FERRY_MAX_KEY_SIZE 4096

typedef struct ferry_store_options {
    size_t struct_size;
    /**
     * The most bytes that the values may have together, all reserved on disk at once.
     * By default the store grows and shrinks with its values.
     */
    uint64_t capacity;
} ferry_store_options;

/**
 * Make an empty store, striped evenly over 1 to FERRY_MAX_DIRECTORIES directories.
 *
 * @param[out] store  Release with ferry_store_free(); NULL on failure.
 * @return 0, why a directory takes no files, -ENOSPC if one lacks room for its share of
 *         the capacity, or -EINVAL.
 */
FERRY_API int ferry_store_create(ferry_engine *engine, const char *const *directories, size_t count,
                                 const ferry_store_options *options, ferry_store **store);

/**
 * Hold disk space for values of this many bytes in all, those already stored included, so
 * that a lack of room shows now. Unlike a capacity, it is no limit. It replaces any earlier
 * reservation.
 *
 * @return 0, or -ENOSPC with the directory and the bytes that it lacks room for.
 */
FERRY_API int ferry_store_reserve(ferry_store *store, uint64_t bytes);

/**
 * Start storing source under key, in place of any value that it had. source->offset must be 0.
 *
 * Keep the memory alive and unchanged until the request has finished. Calls on one key take
 * effect in the order made, so a get may follow a put without a wait. If this call fails, the
 * key keeps its old value. If the request fails or is cancelled, the value is lost: gets
 * fail until the next put.
 *
 * @param[out] request  Release with ferry_request_free(); NULL on failure. Pass NULL to
 *                      leave the waiting to ferry_store_close().
 * @return 0 if accepted, -ENOSPC, -EINVAL, -EBADF for a closed store, -ENOMEM.
 */
FERRY_API int ferry_store_put(ferry_store *store, const void *key, size_t key_size,
                              const ferry_segment *source, ferry_request **request);

/**
 * Start filling into with key's value. into->offset must be 0.
 *
 * Large values need no copy if into lies at the same place within a page as the source did.
 * The request fails with -EIO if the put before it failed or was cancelled.
 *
 * @return As ferry_store_put(), -ENOENT for an unknown key, -EINVAL if the sizes differ.
 */
FERRY_API int ferry_store_get(ferry_store *store, const void *key, size_t key_size,
                              const ferry_segment *into, ferry_request **request);

/** Forget a key. Its unfinished requests go on. Returns 0, or -ENOENT for an unknown key. */
FERRY_API int ferry_store_delete(ferry_store *store, const void *key, size_t key_size);

/** The size of key's value. Returns 0, or -ENOENT for an unknown key. */
FERRY_API int ferry_store_value_size(ferry_store *store, const void *key, size_t key_size,
                                     uint64_t *size);

/**
 * Call visit for each key, oldest first, until it returns other than 0. It must not use the
 * store, or fork. Returns visit's last result, or -EBADF.
 */
FERRY_API int ferry_store_each_key(ferry_store *store,
                                   int (*visit)(const void *key, size_t key_size, void *context),
                                   void *context);

typedef struct ferry_store_stats {
    size_t struct_size;
    uint64_t keys;
    uint64_t live_bytes; /**< Of all values together. */
    uint64_t disk_bytes; /**< What the file systems say that the store's files take. */
    /** Bit i is set if directory i lies in memory (tmpfs), where swapping frees none. */
    uint64_t directories_in_memory;
} ferry_store_stats;

FERRY_API int ferry_store_get_stats(ferry_store *store, ferry_store_stats *stats);

/** As ferry_file_drain(). */
FERRY_API int ferry_store_drain(ferry_store *store, int64_t timeout_ns);

/**
 * Refuse new requests, wait for the others, and give the disk space back.
 *
 * The handle stays valid until ferry_store_free(). Closing it again gives 0.
 *
 * @return 0, or the error of a failed put that nobody waited for.
 */
FERRY_API int ferry_store_close(ferry_store *store);

/** Close a store if it is open, and release it. Its requests stay valid. NULL is ignored. */
FERRY_API void ferry_store_free(ferry_store *store);
