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
    FERRY_ERROR_SYSTEM = 0,     /**< The system or the device refused or failed. */
    FERRY_ERROR_ARGUMENT = 1,   /**< The call was wrong, and nothing was done. */
    FERRY_ERROR_END_OF_FILE = 2 /**< A read went past the end of the file: -ENODATA. */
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
    /** Workers, up to 256. */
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
     * GPUDirect Storage. Default: use it where it is truly active, which compatibility mode
     * is not. On: fail where it is not. Off: never use it. Whatever this says, GPU memory that
     * is strided, managed or checksummed is staged, as are small pieces and partial blocks.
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

/** Why GPUDirect was first tried and passed over, or "". Valid for the engine's life. */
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
     * at the path is replaced, not followed.
     */
    FERRY_OPEN_REPLACE = 1 << 3,
    FERRY_OPEN_NOT_DURABLE = 1 << 4 /**< With REPLACE: skip the fsyncs, and nothing else. */
};

/**
 * Open a regular file. Devices, FIFOs and sockets are refused and never replaced.
 *
 * @param[out] file  Release with ferry_file_free(); NULL on failure.
 * @return 0, what open(2) gives, -EISDIR, or -EINVAL for bad flags, another kind of file,
 *         or an engine that insists on direct I/O where there is none.
 */
FERRY_API int ferry_file_open(ferry_engine *engine, const char *path, unsigned flags,
                              ferry_file **file);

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
 * threads and processes writing beside it through this library. A write that fails or is
 * cancelled leaves its range undefined, and the file may have grown to hold it.
 * An fcntl lock on the file can fail it with -EBUSY.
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
 * @param flags  0 or FERRY_OPEN_NOT_DURABLE.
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
 * without a bounce buffer. Registrations are process-wide. Where GPUDirect is not active, or
 * cuFile has no room to pin the range, it succeeds and transfers go on as they were.
 *
 * Release it before freeing the memory. A transfer into a stale registration, or across the
 * end of one, is staged, or refused if the engine insists on GPUDirect.
 *
 * @return 0, -EINVAL unless it lies in one allocation, -EEXIST if it overlaps another.
 */
FERRY_API int ferry_gpu_register(const void *data, size_t size);

/** End the registration that starts at data. @return 0, -ENOENT or -EIO. */
FERRY_API int ferry_gpu_release(const void *data);

#include "parts/writer.h"

#include "parts/store.h"

#include "parts/optim.h"

#ifdef __cplusplus
}
#endif

#endif
