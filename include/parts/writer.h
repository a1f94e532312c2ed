/* Part of tensorferry.h. */

/** The ferry_crc32() of two runs of bytes, one after the other, from that of each. */
FERRY_API uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size);

/* ---- Writers ----------------------------------------------------------------------- */

/**
 * A new file written from start to end, through a ring of buffers: one fills while the
 * others drain. It takes its path's place when closed, as FERRY_OPEN_REPLACE describes.
 *
 * Once a write has failed, later calls report why, and nothing is published. Calls from
 * several threads take turns, whatever their time-outs. In a forked child they give -EBADF.
 */
typedef struct ferry_writer ferry_writer;

typedef struct ferry_writer_options {
    size_t struct_size;
    /**
     * A multiple of 4 KiB, up to 1 GiB. By default the buffers together are as large as the
     * engine's staging_bytes, or 32 MiB if that is less.
     */
    uint64_t buffer_size;
    uint32_t buffers; /**< From 2 to 1024. The default is 4. */
    uint32_t flags;   /**< 0 or FERRY_OPEN_NOT_DURABLE. */
} ferry_writer_options;

/**
 * Start a file that will replace path.
 *
 * @param[out] writer  Release with ferry_writer_free(); NULL on failure.
 * @return As ferry_file_open(), -EINVAL for a bad option, or -ENOMEM.
 */
FERRY_API int ferry_writer_open(ferry_engine *engine, const char *path,
                                const ferry_writer_options *options, ferry_writer **writer);

/**
 * Append size bytes of host memory, which is free for other use on return.
 *
 * It waits only while every buffer is full. Another thread's bytes never land in between.
 *
 * @return 0, the failure of this write or an earlier one, or -EBADF if it is closed.
 */
FERRY_API int ferry_writer_write(ferry_writer *writer, const void *source, size_t size);

/**
 * As ferry_writer_write(), but stop when the time is up.
 *
 * @param timeout_ns  0 takes what the current buffer has room for; FERRY_FOREVER has no limit.
 * @param[out] taken  How many bytes were appended. If they are too few, it gives -ETIMEDOUT.
 */
FERRY_API int ferry_writer_write_some(ferry_writer *writer, const void *source, size_t size,
                                      int64_t timeout_ns, size_t *taken);

/**
 * Start appending memory of any layout, which goes to the engine and not through the ring.
 *
 * The segment's offset is ignored. Otherwise as ferry_write(): keep the memory alive and
 * unchanged until the request has finished. A segment that is refused appends nothing; one
 * that fails later is reported by its request and by the close. This suits large segments.
 */
FERRY_API int ferry_writer_submit(ferry_writer *writer, const ferry_segment *segment,
                                  ferry_request **request);

/** How many bytes have been appended. It never waits. */
FERRY_API uint64_t ferry_writer_size(const ferry_writer *writer);

/**
 * Send what is buffered and wait for it, which leaves a close only the publishing to do.
 *
 * @return 0, -ETIMEDOUT, or as ferry_writer_write().
 */
FERRY_API int ferry_writer_drain(ferry_writer *writer, int64_t timeout_ns);

/**
 * Write the rest, publish the file and release the buffers. Closing again gives the same result.
 *
 * @return 0, the failure of any write or of publishing, or -ECANCELED if it was aborted.
 */
FERRY_API int ferry_writer_close(ferry_writer *writer);

/** Throw the file away, unless it is closed already. The path keeps what it had. */
FERRY_API void ferry_writer_abort(ferry_writer *writer);

/** Release a writer, aborting it if it is still open. NULL is ignored. */
FERRY_API void ferry_writer_free(ferry_writer *writer);
