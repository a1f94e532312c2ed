/*
 * tensorferry: move tensors between memory and storage at the device's limit.
 *
 * An engine owns worker threads and staging memory. A file is opened on an engine.
 * Reading or writing a file starts a request, which runs in the background until
 * it is waited for. Any address, length and offset works.
 *
 * Errors    A function that returns int gives 0 or a negative errno, and
 *           ferry_last_error() then has the details. The library never prints,
 *           exits or raises a signal.
 * Threads   Every function may be called from any thread at any time, except that
 *           a handle must not be used during or after the call that frees it.
 * Structs   A struct that starts with struct_size only ever grows. Zero it and set
 *           struct_size to its sizeof; zero in any other field means the default.
 *           A NULL pointer to options means all defaults.
 * fork      In the child, engines and read-only files keep working. Files open for
 *           writing give -EBADF, and unfinished requests give -ECANCELED. The parent
 *           is not affected.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef TENSORFERRY_H
#define TENSORFERRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRY_VERSION "0.1.0"
#define FERRY_API __attribute__((visibility("default")))

typedef struct ferry_engine ferry_engine;
typedef struct ferry_file ferry_file;
typedef struct ferry_request ferry_request;

/** The version of the library that is running, in the form of FERRY_VERSION. */
FERRY_API const char *ferry_version(void);

/* ---- Errors ------------------------------------------------------------------------ */

typedef enum ferry_error_kind {
    FERRY_ERROR_SYSTEM = 0,      /**< The system or the device refused or failed. */
    FERRY_ERROR_ARGUMENT = 1,    /**< The call was wrong, and nothing was done. */
    FERRY_ERROR_END_OF_FILE = 2, /**< A read went past the end of the file: -ENODATA. */
    /** A checkpoint is damaged or of another format: -EBADMSG, or -ENOENT for a missing shard. */
    FERRY_ERROR_FORMAT = 3,
    FERRY_ERROR_CHECKSUM = 4 /**< A checkpoint's bytes are not those that were saved: -EBADMSG. */
} ferry_error_kind;

#define FERRY_NO_OFFSET UINT64_MAX

typedef struct ferry_error {
    int code; /**< The negative errno that the call returned. */
    ferry_error_kind kind;
    uint64_t offset;     /**< Where in the file, or FERRY_NO_OFFSET. */
    const char *path;    /**< Which file, or "". */
    const char *reason;  /**< What went wrong, without the path. */
    const char *message; /**< The path and the reason, ready to show. */
} ferry_error;

/** The calling thread's latest failure. Never NULL; valid until the thread's next one. */
FERRY_API const ferry_error *ferry_last_error(void);

/* ---- Memory ------------------------------------------------------------------------ */

/**
 * Allocate uninitialized, page-aligned memory, on huge pages where the size allows.
 *
 * Transfers between it and aligned file offsets need no copy. A forked child
 * inherits it like any other memory.
 *
 * @param[out] data  Release with ferry_buffer_free(). Not NULL on success, even for size 0.
 * @return 0 or -ENOMEM.
 */
FERRY_API int ferry_buffer_alloc(size_t size, void **data);

/** Release a buffer, given the size that it was allocated with. NULL is ignored. */
FERRY_API void ferry_buffer_free(void *data, size_t size);

typedef struct ferry_copy_range {
    void *into;
    const void *source;
    size_t size;
} ferry_copy_range;

/**
 * Copy ranges of host memory at the memory's full speed, and return when all have arrived.
 *
 * A large total is shared between a few threads, and its stores go around the cache.
 * No destination may overlap a source or another destination.
 *
 * @return 0, or -EINVAL for a NULL address or a total past 2^62, with nothing copied.
 */
FERRY_API int ferry_copy_many(const ferry_copy_range *ranges, size_t count);

/* ---- Engines ----------------------------------------------------------------------- */

typedef enum ferry_switch { FERRY_DEFAULT = 0, FERRY_ON = 1, FERRY_OFF = 2 } ferry_switch;

typedef struct ferry_engine_options {
    size_t struct_size;
    /** "uring", "aio" or "threads". The default, "auto", takes the first that works. */
    const char *backend;
    /** The most bytes in one device request: a multiple of 4 KiB, up to 1 GiB. */
    uint64_t block_size;
    /** Memory for data that can't go straight to the device: 4 KiB a thread up to 64 GiB. */
    uint64_t staging_bytes;
    /** The most device requests that each worker keeps in flight, up to 4096. */
    uint32_t queue_depth;
    /** Workers, up to 256. They inherit the caller's affinity, but not OpenMP's binding of it. */
    uint32_t threads;
    /**
     * On: always bypass the page cache, and refuse a file that can't. Off: never bypass it.
     * Default: bypass it where the file system allows, but read what it already holds.
     */
    ferry_switch direct;
    /** On: hand the kernel one block per call. Off (default): a batch per call. */
    ferry_switch single_submit;
    /** On (default): refill the queue as blocks finish. Off: finish each batch first. */
    ferry_switch overlap_events;
    /**
     * GPUDirect Storage. On: open cuFile, which puts a context on every visible GPU, and fail
     * where GPUDirect is not truly active, as in compatibility mode. Default: use it where it is
     * active, once such an engine or ferry_gpu_register() has opened cuFile. Off: never use it.
     * Whatever this says, GPU memory that is strided, managed or checksummed is staged, as are
     * small pieces and partial blocks.
     */
    ferry_switch gds;
} ferry_engine_options;

/**
 * Parse a size as people type it: "4096", "256M", "256MiB", "256 mb", "0.25G".
 *
 * K, M, G and T are powers of 1024 in every spelling. A fraction needs a unit and is
 * rounded down to whole bytes.
 *
 * @return 0 or -EINVAL.
 */
FERRY_API int ferry_parse_size(const char *text, uint64_t *bytes);

/**
 * Set the field called name from text, such as ("block_size", "1M") or ("direct", "off").
 *
 * Switches take on, off, true, false, yes, no, 1 and 0. Every field takes "auto" for
 * its default. No pointer to text is kept.
 *
 * @return 0, or -EINVAL for an unknown name or a value that is out of range (as 0 is).
 */
FERRY_API int ferry_engine_options_set(ferry_engine_options *options, const char *name,
                                       const char *text);

/**
 * Where the default engine looks for saved settings: $TENSORFERRY_SETTINGS, or else
 * tensorferry/settings.conf under $XDG_CONFIG_HOME or ~/.config. The file need not exist.
 *
 * @param[out] path  Room for size bytes. "" if the variable is "none", or there is no home.
 * @return 0 or -ENAMETOOLONG.
 */
FERRY_API int ferry_settings_path(char *path, size_t size);

/**
 * Set the fields that a settings file names, in lines such as "block_size = 1M".
 *
 * @return 0, what open(2) gives, or -EINVAL for a bad line. A failure changes no field.
 */
FERRY_API int ferry_settings_read(const char *path, ferry_engine_options *options);

/**
 * Start an engine.
 *
 * Wherever a function takes an engine, NULL means the process's default engine. That one
 * starts on first use, with the saved settings and, over those, the environment's:
 * TENSORFERRY_BACKEND, TENSORFERRY_BLOCK_SIZE and so on for each field.
 *
 * @param[out] engine  Release with ferry_engine_free(); NULL on failure.
 * @return 0, -EINVAL for a bad option, or why the chosen backend can't start.
 */
FERRY_API int ferry_engine_create(const ferry_engine_options *options, ferry_engine **engine);

/** Release an engine. Its workers stop once its files are freed too. NULL is ignored. */
FERRY_API void ferry_engine_free(ferry_engine *engine);

/** Fill options with what is in effect: the real backend, and the defaults that are fixed. */
FERRY_API int ferry_engine_get_options(ferry_engine *engine, ferry_engine_options *options);

/** Why "auto" passed over each faster backend, or "". Valid for the engine's life. */
FERRY_API const char *ferry_engine_fallback_reason(ferry_engine *engine);

/** Why GPUDirect was first passed over, or "". Valid for the engine's life. */
FERRY_API const char *ferry_engine_gds_reason(ferry_engine *engine);

/** Totals since the engine started. Each byte moved counts under exactly one path. */
typedef struct ferry_stats {
    size_t struct_size;
    uint64_t zero_copy_bytes; /**< Straight between the caller's memory and the device. */
    uint64_t staged_bytes;    /**< Between staging memory and the device. */
    uint64_t cached_bytes;    /**< Through the page cache. */
    uint64_t read_bytes;
    uint64_t written_bytes;
    uint64_t device_requests;    /**< Reads and writes handed to the backend. */
    uint64_t submit_calls;       /**< Calls that handed them over. */
    uint64_t overlapped_blocks;  /**< Blocks begun while an earlier batch was in flight. */
    uint64_t retries;            /**< Short or interrupted transfers that were resumed. */
    uint64_t peak_queue_depth;   /**< The most device requests that one worker had in flight. */
    uint64_t peak_staging_bytes; /**< The sum of each worker's most staging in use. */
    uint64_t threads_used;       /**< Workers that have moved any bytes. */
    uint64_t gds_bytes;          /**< A fourth path: straight between a GPU and the drive. */
} ferry_stats;

FERRY_API int ferry_engine_get_stats(ferry_engine *engine, ferry_stats *stats);

/* ---- Files ------------------------------------------------------------------------- */

enum {
    FERRY_OPEN_READ = 0,          /**< Read an existing file. */
    FERRY_OPEN_WRITE = 1 << 0,    /**< Read and write it. */
    FERRY_OPEN_CREATE = 1 << 1,   /**< With WRITE: make it if it is missing. */
    FERRY_OPEN_TRUNCATE = 1 << 2, /**< With WRITE: empty it. */
    /**
     * In place of the flags above: write a new file that takes the path's place, atomically
     * and durably, at ferry_file_close(). Whatever fails, the path holds the old file or the
     * whole new one. The new file gets the old one's permissions, or the umask's. A symlink
     * at the path is replaced, not followed, unless it leads to a descriptor in /proc.
     *
     * Where no rename can do that, the file is written in place, and a failure damages it:
     * on a mount that refuses one, at a mount point, and in a directory that takes no new
     * files. ferry_file_get_save_info() says so. An empty file that this process has open is
     * written in place too, and is empty again after a failure.
     */
    FERRY_OPEN_REPLACE = 1 << 3,
    FERRY_OPEN_NOT_DURABLE = 1 << 4, /**< With REPLACE: skip the fsyncs, and nothing else. */
    FERRY_OPEN_ATOMIC = 1 << 5,      /**< With REPLACE: fail rather than write in place. */
    FERRY_OPEN_IN_PLACE = 1 << 6,    /**< With REPLACE: always write in place. Not with ATOMIC. */
    /**
     * With REPLACE: treat the path as fopen(3) would. A symlink stays, and its target is
     * replaced. A file that may not be written is refused. One that this process has open for
     * writing is written in place, and so is an empty local one that any process has open.
     */
    FERRY_OPEN_FOLLOW = 1 << 7,
    /** With REPLACE: writes go nowhere, for their checksums' sake. The path is only a label. */
    FERRY_OPEN_DISCARD = 1 << 8,
    /**
     * With READ: a file such as a checkpoint, whose bytes may be wanted again or by others. It is
     * read through the page cache if it has up to 8 MiB, is on a network or FUSE mount, or if
     * $LOCAL_WORLD_SIZE is above 1. So is any request of up to 2 MiB. An engine that insists on
     * direct I/O ignores this, and the next.
     */
    FERRY_OPEN_SHARED = 1 << 9,
    FERRY_OPEN_CACHED = 1 << 10 /**< With READ: read it all through the page cache. */
};

/**
 * Open a regular file. Devices, FIFOs and sockets, and links to them, are refused and never
 * replaced.
 *
 * @param[out] file  Release with ferry_file_free(); NULL on failure.
 * @return 0, what open(2) gives, -EISDIR, or -EINVAL for bad flags, another kind of file,
 *         or an engine that insists on direct I/O where there is none.
 */
FERRY_API int ferry_file_open(ferry_engine *engine, const char *path, unsigned flags,
                              ferry_file **file);

/** How a REPLACE file, or a writer, reaches its path. */
typedef struct ferry_save_info {
    size_t struct_size;
    /**
     * Why it is not atomic, where the user should be warned; otherwise NULL. The text is static.
     * It is known at the open, unless a rename that should have worked is refused at the close.
     */
    const char *obstacle;
    bool is_mount_wide; /**< The obstacle is the file system's, and not this path's. */
    /**
     * Write from start to end, with no gaps: the mount may refuse anything else. The writes go
     * through the page cache, one at a time, whatever the engine's direct option.
     */
    bool is_in_order;
} ferry_save_info;

/** It also works once the file is closed. @return 0, or -EINVAL for another kind of file. */
FERRY_API int ferry_file_get_save_info(const ferry_file *file, ferry_save_info *info);

/** What a directory can promise. Only is_local is filled without FERRY_DIRECTORY_TRY. */
typedef struct ferry_directory_info {
    size_t struct_size;
    bool is_local;        /**< Its file system is known to be this host's alone. */
    bool renames;         /**< A save under a new name is atomic. */
    bool replaces;        /**< So is one over a file. */
    bool renames_open;    /**< An open file's name can change, or go, as a store needs. */
    bool writes_anywhere; /**< Writes need not be in order. Tried only where it renames. */
    bool syncs_names;     /**< The directory can be synced. */
} ferry_directory_info;

enum { FERRY_DIRECTORY_TRY = 1 << 0 /**< Find out with small files, which are removed again. */ };

FERRY_API int ferry_directory_get_info(const char *path, unsigned flags,
                                       ferry_directory_info *info);

/** The file's size now. Unfinished writes may or may not count. */
FERRY_API int ferry_file_size(ferry_file *file, uint64_t *size);

#define FERRY_FOREVER (-1)

/**
 * Wait for every request submitted so far, without reporting their outcomes.
 *
 * @param timeout_ns  0 only looks; FERRY_FOREVER has no limit.
 * @return 0 or -ETIMEDOUT.
 */
FERRY_API int ferry_file_drain(ferry_file *file, int64_t timeout_ns);

/**
 * Wait for every request submitted so far, then make the file and its name durable.
 *
 * @return 0, the error of a failed write that nobody waited for, or fsync's. A failed
 *         fsync is final: every later sync, and the close, report it too.
 */
FERRY_API int ferry_file_sync(ferry_file *file);

/**
 * Refuse new requests, wait for the others, and close. A REPLACE file is published, unless
 * any write to it failed or was cancelled. Other files are not synced.
 *
 * The handle stays valid until ferry_file_free(). Closing it again gives 0.
 *
 * @return 0, the error of a failed write that nobody waited for, or that of closing.
 */
FERRY_API int ferry_file_close(ferry_file *file);

/** Cancel all requests, wait for them, and close. A REPLACE file is thrown away. */
FERRY_API void ferry_file_abort(ferry_file *file);

/**
 * Release a file. If it is still open, a REPLACE file is aborted, and any other is closed
 * with no way to learn the outcome. Its requests stay valid. NULL is ignored.
 */
FERRY_API void ferry_file_free(ferry_file *file);

/* ---- Transfers --------------------------------------------------------------------- */

#define FERRY_MAX_DIMENSIONS 64

/** DLPack's device types. Any other is refused by name. */
enum { FERRY_DEVICE_HOST = 1, FERRY_DEVICE_CUDA = 2 };

/** Memory that is not one run of host bytes. The file holds its items in row-major order. */
typedef struct ferry_layout {
    size_t struct_size;
    size_t item_size; /**< 0, with no dimensions, for one run of bytes. */
    size_t dimensions;
    const int64_t *shape;
    /** In bytes. May be negative; a destination's may not make items overlap. */
    const int64_t *strides;
    /**
     * For lazily negated or conjugated floats: where bit i is set, the top bit of each
     * item's byte i is flipped on the way to or from the file.
     */
    uint64_t sign_bytes;
    /** 0 means the host. Which GPU it is follows from the address. */
    int64_t device_type;
    /**
     * A CUstream or cudaStream_t of that GPU's primary context; NULL for the legacy default
     * stream. The transfer follows the work that it holds when the request is submitted, and
     * is complete on the GPU when the request has finished.
     */
    void *stream;
} ferry_layout;

/** Some memory, and its place in a file. */
typedef struct ferry_segment {
    void *data;                 /**< The first item. A write only reads it. */
    size_t size;                /**< Bytes in the file: with a layout, all items' together. */
    uint64_t offset;            /**< offset + size may not pass 2^62. */
    const ferry_layout *layout; /**< NULL for plain bytes. */
} ferry_segment;

typedef struct ferry_transfer_options {
    size_t struct_size;
    /** On: afterwards, read the range again by plain pread and compare; -EIO if it differs. */
    ferry_switch validate;
    uint32_t reserved; /**< Must be zero. */
    /**
     * If not NULL: room for each segment's ferry_crc32(), worked out as its bytes pass. It is
     * in use, like the data, until the request finishes. A write's segments may not overlap.
     */
    uint32_t *checksums;
} ferry_transfer_options;

/** Continue the CRC-32 of zip and zlib over more bytes. The CRC of no bytes is 0. */
FERRY_API uint32_t ferry_crc32(uint32_t crc, const void *data, size_t size);

/** The ferry_crc32() of two runs of bytes, one after the other, from that of each. */
FERRY_API uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size);

/**
 * Start filling size bytes at into from the file at offset.
 *
 * Keep the memory alive, and leave it alone, until the request has finished. Requests on
 * one file that overlap, one of them a write, take effect in the order submitted.
 * Reading past the end of the file fails the request with -ENODATA.
 *
 * @param[out] request  Release with ferry_request_free(); NULL on failure. Pass NULL to
 *                      leave the waiting to ferry_file_sync() or ferry_file_close().
 * @return 0 if accepted, -EINVAL for a bad range, -EBADF for a closed file, -ENOMEM.
 */
FERRY_API int ferry_read(ferry_file *file, void *into, size_t size, uint64_t offset,
                         ferry_request **request);

/**
 * Start writing size bytes from source to the file at offset, growing the file to fit.
 *
 * As ferry_read(), and -EBADF for a read-only file. No other byte changes, even with other
 * threads, processes and hosts writing beside it through this library. A write that fails
 * or is cancelled leaves its range undefined, and the file may have grown to hold it.
 * On a local file system, an fcntl lock on the file can fail it with -EBUSY.
 * Completion is not durability: follow it with ferry_file_sync().
 */
FERRY_API int ferry_write(ferry_file *file, const void *source, size_t size, uint64_t offset,
                          ferry_request **request);

/**
 * Start one request that fills many segments, in any order. Small neighbours share
 * device requests. The array and the layouts are copied; the data is not.
 */
FERRY_API int ferry_read_many(ferry_file *file, const ferry_segment *segments, size_t count,
                              const ferry_transfer_options *options, ferry_request **request);

/** As ferry_read_many(), for writing. Where segments overlap, the later one wins. */
FERRY_API int ferry_write_many(ferry_file *file, const ferry_segment *segments, size_t count,
                               const ferry_transfer_options *options, ferry_request **request);

/** Open path, fill size bytes at into from offset, and close it. */
FERRY_API int ferry_read_file(ferry_engine *engine, const char *path, void *into, size_t size,
                              uint64_t offset, const ferry_transfer_options *options);

/**
 * Replace path with size bytes from source, as FERRY_OPEN_REPLACE describes.
 *
 * @param flags  Any of those that go with FERRY_OPEN_REPLACE.
 */
FERRY_API int ferry_write_file(ferry_engine *engine, const char *path, const void *source,
                               size_t size, unsigned flags, const ferry_transfer_options *options);

/* ---- Requests ---------------------------------------------------------------------- */

/**
 * Wait for a request and report its outcome, as often as it is asked for.
 *
 * A request moves all of its bytes or fails. After any result but -ETIMEDOUT, nothing
 * touches its memory. (A device's own ETIMEDOUT or ENODATA is reported as -EIO.)
 *
 * @param timeout_ns  0 only looks; FERRY_FOREVER has no limit.
 * @return 0, -ETIMEDOUT if it is still running, -ECANCELED, or why it failed.
 */
FERRY_API int ferry_request_wait(ferry_request *request, int64_t timeout_ns);

/** Whether the request has finished, well or not. This does not count as waiting for it. */
FERRY_API bool ferry_request_done(const ferry_request *request);

/** How many of its bytes a request has moved so far, for showing progress. It never waits. */
FERRY_API uint64_t ferry_request_bytes_moved(const ferry_request *request);

/**
 * Ask a request to stop, without waiting. Blocks that the device already has still land,
 * so the memory is in use until the request is done.
 *
 * @return true if it will end with -ECANCELED; false if it had already finished or failed.
 */
FERRY_API bool ferry_request_cancel(ferry_request *request);

/**
 * Call callback(context) once, when the request has finished: at once if it has, otherwise
 * on the thread that finishes it, maybe just after a wait has returned. The callback must
 * not block, or close or free a file or an engine. It is not called in a forked child.
 * It runs under none of the library's locks, so it may start requests, also on a store.
 *
 * @return 0, or -EBUSY if the request already has a callback to make.
 */
FERRY_API int ferry_request_on_done(ferry_request *request, void (*callback)(void *context),
                                    void *context);

/** Release a request. An unfinished one goes on, and still needs its memory. NULL is ignored. */
FERRY_API void ferry_request_free(ferry_request *request);

/* ---- GPUs -------------------------------------------------------------------------- */

/*
 * The CUDA driver and cuFile are loaded on first use. Where they are missing, and in a child
 * forked after that first use, these calls and transfers of GPU memory give -ENODEV.
 */

FERRY_API int ferry_gpu_count(int *count);

/** Allocate uninitialized memory on the GPU with this index. Release with ferry_gpu_free(). */
FERRY_API int ferry_gpu_alloc(int index, size_t size, void **data);

/** NULL is ignored. */
FERRY_API void ferry_gpu_free(void *data);

/** Copy between host memory and a GPU's, either way, after the legacy default stream's work. */
FERRY_API int ferry_gpu_copy(void *to, const void *from, size_t size);

/**
 * Register GPU memory that will be used many times, so that GPUDirect reaches any part of it
 * without a bounce buffer. This opens cuFile, as ferry_engine_options.gds describes.
 * Registrations are process-wide. Where GPUDirect is not active, or cuFile has no room to pin
 * the range, it succeeds and transfers go on as they were.
 *
 * Release it before freeing the memory. A transfer into a stale registration, or across the
 * end of one, is staged, or refused if the engine insists on GPUDirect.
 *
 * @return 0, -EINVAL unless it lies in one allocation, -EEXIST if it overlaps another.
 */
FERRY_API int ferry_gpu_register(const void *data, size_t size);

/** End the registration that starts at data. @return 0, -ENOENT or -EIO. */
FERRY_API int ferry_gpu_release(const void *data);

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
    uint32_t flags;   /**< FERRY_OPEN_NOT_DURABLE, _ATOMIC, _IN_PLACE and _FOLLOW. */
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

/** As ferry_file_get_save_info(). */
FERRY_API int ferry_writer_get_save_info(ferry_writer *writer, ferry_save_info *info);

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

/** Throw the file away, unless it is closed already. An atomic one leaves the path as it was. */
FERRY_API void ferry_writer_abort(ferry_writer *writer);

/** Release a writer, aborting it if it is still open. NULL is ignored. */
FERRY_API void ferry_writer_free(ferry_writer *writer);

/* ---- Reading checkpoints ----------------------------------------------------------- */

/**
 * A safetensors file, or all the shards of a model, open for reading. It never changes: a save
 * that replaces its files is not seen. It holds up to two descriptors for each file.
 *
 * Its tensors are numbered from 0, file by file, in the order of their data. Every pointer that
 * it gives is valid until ferry_checkpoint_free().
 */
typedef struct ferry_checkpoint ferry_checkpoint;

/** UTF-8, which may hold NULs. In text from the library, another NUL follows the last byte. */
typedef struct ferry_text {
    const char *data;
    size_t size;
} ferry_text;

typedef struct ferry_metadata {
    ferry_text key, value;
} ferry_metadata;

enum {
    /** Ignore all checksums, as for a file that was edited in place. GPUDirect needs this. */
    FERRY_CHECKPOINT_UNCHECKED = 1 << 0
};

/**
 * Read a checkpoint's headers, and check them against each other and the files' sizes.
 *
 * path is a safetensors file, a shard index (*.json), or a folder. In a folder it takes the first
 * there is of model.safetensors, model.safetensors.index.json, the only other index, and the only
 * other *.safetensors. A header or an index may have 100,000,000 bytes.
 *
 * @param[out] checkpoint  Release with ferry_checkpoint_free(); NULL on failure.
 * @return 0, -EBADMSG for a damaged or foreign file, -ENOMEM, or as ferry_file_open().
 */
FERRY_API int ferry_checkpoint_open(ferry_engine *engine, const char *path, unsigned flags,
                                    ferry_checkpoint **checkpoint);

typedef struct ferry_checkpoint_info {
    size_t struct_size;
    size_t files; /**< Not counting an index. */
    size_t tensors;
    /** Names that the index lists and no shard holds, as happens with tied weights. */
    size_t absent_tensors;
    /** NULL if there is none. Where shards give one key several values, the first counts. */
    const ferry_metadata *metadata;
    size_t metadata_count;
} ferry_checkpoint_info;

FERRY_API int ferry_checkpoint_get_info(const ferry_checkpoint *checkpoint,
                                        ferry_checkpoint_info *info);

typedef struct ferry_tensor_info {
    size_t struct_size;
    ferry_text name;
    const char *dtype; /**< As safetensors spells it: "F32", "BF16", "I64", "F8_E4M3" and so on. */
    size_t dimensions; /**< Up to FERRY_MAX_DIMENSIONS. */
    const int64_t *shape;
    uint64_t size;     /**< In bytes. Its items are little-endian, in row-major order. */
    const char *path;  /**< The file that holds it. */
    uint64_t offset;   /**< From the start of that file. */
    uint32_t checksum; /**< The ferry_crc32() that was saved with it. */
    bool has_checksum; /**< Other libraries save none. */
} ferry_tensor_info;

/** Describe the tensor with this number. @return 0, or -EINVAL if there are too few. */
FERRY_API int ferry_checkpoint_get_tensor(const ferry_checkpoint *checkpoint, size_t tensor,
                                          ferry_tensor_info *info);

/** Find a tensor's number. @return 0, or -ENOENT for an unknown name. */
FERRY_API int ferry_checkpoint_find(const ferry_checkpoint *checkpoint, const char *name,
                                    size_t *tensor);

/** Some memory, and the bytes of a tensor that belong in it. */
typedef struct ferry_tensor_part {
    size_t tensor;
    ferry_segment into; /**< Its offset counts from the tensor's first byte. */
} ferry_tensor_part;

/**
 * Start one request that fills many parts, in any order and from any shards. The memory may be
 * strided or on a GPU. Otherwise as ferry_read_many().
 *
 * A checksum covers a whole tensor, so a tensor is checked if this call reads all of it: as one
 * part, or as several that do not overlap. A mismatch fails the request with -EBADMSG and names
 * the tensor. Every part has then been filled with what the file holds.
 *
 * @param[out] request  Release with ferry_request_free(); NULL on failure. It must be given.
 * @return 0 if accepted, -EINVAL for a part that lies outside its tensor, -ENOMEM. Once one
 *         shard's reads have begun, it is the request that reports a refusal of another's.
 */
FERRY_API int ferry_checkpoint_read(ferry_checkpoint *checkpoint, const ferry_tensor_part *parts,
                                    size_t count, ferry_request **request);

/**
 * Read every file through 24 MiB of buffers, compare the checksums that there are, and return.
 *
 * Absent tensors count as damage, unless the index's total_size shows that no bytes are missing.
 *
 * @return 0, -EBADMSG, -ENOMEM, or why a read failed.
 */
FERRY_API int ferry_checkpoint_verify(ferry_checkpoint *checkpoint);

/** Wait for a checkpoint's reads, and release it. Its requests stay valid. NULL is ignored. */
FERRY_API void ferry_checkpoint_free(ferry_checkpoint *checkpoint);

/* ---- Writing checkpoints ----------------------------------------------------------- */

/** A tensor to write. Its name and shape are copied, and its data is only read. */
typedef struct ferry_tensor {
    ferry_text name;
    const char *dtype; /**< As in ferry_tensor_info. With the shape, it gives the size. */
    size_t dimensions;
    const int64_t *shape;
    const void *data;           /**< The first item. */
    const ferry_layout *layout; /**< NULL for row-major items in host memory. */
} ferry_tensor;

typedef struct ferry_checkpoint_write_options {
    size_t struct_size;
    /** NULL for none. Every shard gets it. Of two with one key, readers take the later. */
    const ferry_metadata *metadata;
    size_t metadata_count;
    /**
     * If not 0, path is a folder, which is made if it is missing. The tensors are split, in the
     * order given, into shards with up to this many bytes of data; a larger tensor gets its own.
     * Several shards get model.safetensors.index.json, and a single one is model.safetensors.
     * Whatever fails, the folder holds the old model or the new one. Then the old one is removed.
     */
    uint64_t max_shard_size;
    /** FERRY_OPEN_NOT_DURABLE, _ATOMIC, _IN_PLACE and, without shards, _FOLLOW. */
    uint32_t flags;
    uint32_t reserved; /**< Must be zero. */
} ferry_checkpoint_write_options;

/**
 * Save tensors as safetensors, with checksums, replacing path as FERRY_OPEN_REPLACE describes.
 *
 * A file's data section is the one that the stock library would write. options may be NULL.
 *
 * @return 0, -EEXIST for a repeated name, -EINVAL for another bad tensor or option, -EAGAIN if a
 *         tensor changed during a save that is in order, -ENOMEM, or why the file failed.
 */
FERRY_API int ferry_checkpoint_write(ferry_engine *engine, const char *path,
                                     const ferry_tensor *tensors, size_t count,
                                     const ferry_checkpoint_write_options *options);

/**
 * A checkpoint whose tensors are not all in memory at once, nor known in advance. The old one is
 * not touched before ferry_checkpoint_writer_close().
 *
 * A file's data is in the order added. It is copied once more, into the stock library's order, if
 * it is under 64 MiB, needs over 1 MiB of header, would have a tensor that is misaligned for its
 * dtype, or has to be written in place or in order.
 *
 * Once a write has failed, later calls report why, and nothing is published. A call gives -EBUSY
 * while another thread is in one, and -EBADF after the close or in a forked child.
 */
typedef struct ferry_checkpoint_writer ferry_checkpoint_writer;

/**
 * Start a checkpoint that will replace path. Free it before the engine.
 *
 * @param[out] writer  Release with ferry_checkpoint_writer_free(); NULL on failure.
 * @return As ferry_file_open(), -EINVAL for a bad option, or -ENOMEM.
 */
FERRY_API int ferry_checkpoint_writer_open(ferry_engine *engine, const char *path,
                                           const ferry_checkpoint_write_options *options,
                                           ferry_checkpoint_writer **writer);

/**
 * Write more tensors. Their memory is the caller's again on return.
 *
 * @return As ferry_checkpoint_write(). If a name, dtype or shape is refused, none of the tensors
 *         is added, and the writer can go on.
 */
FERRY_API int ferry_checkpoint_writer_add(ferry_checkpoint_writer *writer,
                                          const ferry_tensor *tensors, size_t count);

/** Finish the checkpoint and put it in the old one's place. */
FERRY_API int ferry_checkpoint_writer_close(ferry_checkpoint_writer *writer);

/** After the close: how the file, or a folder's index, reached its path. */
FERRY_API int ferry_checkpoint_writer_get_save_info(const ferry_checkpoint_writer *writer,
                                                    ferry_save_info *info);

/** Release a writer, and throw its files away unless it was closed. NULL is ignored. */
FERRY_API void ferry_checkpoint_writer_free(ferry_checkpoint_writer *writer);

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
 * reservation. A file system that can't set space aside is only checked for room.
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

/* ---- AdamW with its state on disk -------------------------------------------------- */

/*
 * An optimizer keeps float32 state for its parameters in a store, cut into chunks. A step
 * updates one chunk while the next ones are being read and the last ones written. The caller
 * keeps the parameters, their gradients and their step counts.
 *
 * It takes one call at a time: another, from a hook or a second thread, gives -EBUSY.
 */
typedef struct ferry_adamw ferry_adamw;

typedef enum ferry_float_type {
    FERRY_FLOAT32 = 0,
    FERRY_BFLOAT16 = 1,
    FERRY_FLOAT16 = 2
} ferry_float_type;

/** The arrays of a parameter's state. Each holds a float per element, and starts as zeros. */
typedef enum ferry_adamw_part {
    FERRY_ADAMW_EXP_AVG = 0,
    FERRY_ADAMW_EXP_AVG_SQ = 1,
    FERRY_ADAMW_MAX_EXP_AVG_SQ = 2, /**< Used with FERRY_ADAMW_AMSGRAD. */
    /**
     * Used for 16-bit parameters, which are set to it, rounded. Where a step finds a weight
     * that is not its rounded master, the weight wins, so the caller may change weights.
     */
    FERRY_ADAMW_MASTER_WEIGHT = 3
} ferry_adamw_part;

#define FERRY_ADAMW_PARTS 4

enum {
    FERRY_ADAMW_AMSGRAD = 1 << 0,
    FERRY_ADAMW_MAXIMIZE = 1 << 1,
    FERRY_ADAMW_FORGET = 1 << 2 /**< Start this step from a state of zeros. */
};

typedef struct ferry_adamw_options {
    size_t struct_size;
    /** Memory for the chunks in flight; 256 MiB by default. Less than 4 MiB counts as 4 MiB. */
    uint64_t memory_limit;
    /** The most threads that do arithmetic, the caller's included. Default: one a processor. */
    uint32_t threads;
    uint32_t reserved; /**< Must be zero. */
} ferry_adamw_options;

/**
 * Make an optimizer with no parameters. Several may share a store; free that last.
 *
 * Optimizers that take turns share their buffers too.
 *
 * @param[out] adamw  Release with ferry_adamw_free(); NULL on failure.
 * @return 0, -EINVAL or -ENOMEM.
 */
FERRY_API int ferry_adamw_create(ferry_store *store, const ferry_adamw_options *options,
                                 ferry_adamw **adamw);

/** The instructions that steps use: "avx512", "avx2", "neon" or "scalar". All give equal bits. */
FERRY_API const char *ferry_adamw_kernel(void);

/** The most elements in a chunk, and so in one call of a hook. */
FERRY_API size_t ferry_adamw_chunk_elements(const ferry_adamw *adamw);

/**
 * Add parameters with these numbers of elements, and reserve disk space for their state.
 * Parameters are numbered from 0 in the order added. Those of one call share chunks.
 *
 * type and flags say how much to reserve. A step may use others.
 *
 * @return 0, or with nothing added: -ENOSPC, -EINVAL, -ENOMEM.
 */
FERRY_API int ferry_adamw_add(ferry_adamw *adamw, const uint64_t *elements, size_t count,
                              ferry_float_type type, unsigned flags);

/** One parameter's share of a step. Unlike in options, zero here means zero. */
typedef struct ferry_adamw_update {
    size_t struct_size;
    size_t parameter;
    uint64_t step;        /**< How many it has had, counting this one. */
    void *values;         /**< All its elements, or NULL to reach them through the hooks. */
    const void *gradient; /**< NULL if values is. */
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    double gradient_scale; /**< The gradient is divided by this, unless it is 0. */
    ferry_float_type value_type, gradient_type;
    uint32_t flags;
    uint32_t reserved; /**< Must be zero. */
} ferry_adamw_update;

/** All run on the calling thread, and may be NULL. A negative errno from one ends the call. */
typedef struct ferry_adamw_hooks {
    size_t struct_size;
    void *context;
    /** Called about every 50 ms, also while the device stalls. */
    int (*poll)(void *context);
    /**
     * For a parameter that is strided or on a GPU: point values and gradient at copies of
     * count of its elements, from first on. update is an index into the step's array.
     */
    int (*fetch)(void *context, size_t update, uint64_t first, size_t count, void **values,
                 const void **gradient);
    /** Copy the values of the latest fetch back. */
    int (*commit)(void *context, size_t update, uint64_t first, size_t count);
} ferry_adamw_hooks;

/**
 * Update the listed parameters, each at most once, and wait until their state is written.
 *
 * If it fails once it has begun, parameters and state are half updated. Steps, reads and
 * writes then give -ENOTRECOVERABLE until ferry_adamw_reset().
 *
 * @return 0; -EINVAL for a bad update, with nothing changed; a hook's or the store's error.
 */
FERRY_API int ferry_adamw_step(ferry_adamw *adamw, const ferry_adamw_update *updates, size_t count,
                               const ferry_adamw_hooks *hooks);

/** Some memory, and its place in one part of a parameter's state. */
typedef struct ferry_adamw_range {
    float *data;
    uint64_t first, count; /**< In elements. */
    size_t parameter;
    ferry_adamw_part part;
    uint32_t reserved; /**< Must be zero. */
} ferry_adamw_range;

/** Copy state out. Ranges that share a chunk share its read. A failure harms nothing. */
FERRY_API int ferry_adamw_read(ferry_adamw *adamw, const ferry_adamw_range *ranges, size_t count,
                               const ferry_adamw_hooks *hooks);

/** Copy state in, from ranges that do not overlap. It fails as a step does. */
FERRY_API int ferry_adamw_write(ferry_adamw *adamw, const ferry_adamw_range *ranges, size_t count,
                                const ferry_adamw_hooks *hooks);

/** Make all state zeros, and forget any failure. Returns 0 or -EBUSY. */
FERRY_API int ferry_adamw_reset(ferry_adamw *adamw);

/** Release an optimizer, and the disk space of its state. NULL is ignored. */
FERRY_API void ferry_adamw_free(ferry_adamw *adamw);

#ifdef __cplusplus
}
#endif

#endif
