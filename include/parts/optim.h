/* Part of tensorferry.h. */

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
 * Make an optimizer with no parameters. Give it a store of its own, and free that last.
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

/** Release an optimizer. Its state takes up disk space until the store closes. NULL is ignored. */
FERRY_API void ferry_adamw_free(ferry_adamw *adamw);
