/* Casting between floating-point dtypes, which are named as safetensors names them. */
#ifndef FERRY_MEMORY_CAST_H
#define FERRY_MEMORY_CAST_H

#include <stddef.h>
#include <stdint.h>

/*
 * From any float of 8 bits or more to F16, BF16, F32 or F64, rounding once, to nearest and ties to
 * even. The memory need not be aligned. Returns how many finite items became infinite, or -EINVAL.
 */
int64_t ferry_cast(void *into, size_t into_size, const char *into_dtype, const void *source,
                   size_t size, const char *dtype);

#endif
