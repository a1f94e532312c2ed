#include <zlib.h>
#ifdef FERRY_HAS_ISAL
#include <isa-l/crc.h>
#endif

#include "tensorferry.h"

static uint32_t by_library(uint32_t crc, const void *data, size_t size)
{
    if (!size)
        return crc;
#ifdef FERRY_HAS_ISAL
    return crc32_gzip_refl(crc, data, size);
#else
    return (uint32_t)crc32_z(crc, data, size);
#endif
}

#ifdef __x86_64__
#include <immintrin.h>

enum { LANES = 8, ROW = LANES * sizeof(__m256i), SMALLEST_FOLDED = 8 * ROW };

/* Distributions' ISA-L multiplies more than 128 bits at a time only with AVX-512. */
static bool folding_is_faster(void)
{
#ifdef FERRY_HAS_ISAL
    if (__builtin_cpu_supports("avx512f"))
        return false;
#endif
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
}

/* Reduces whole rows to one that has the same remainder, and leaves that to the library. */
__attribute__((target("avx2,vpclmulqdq"))) static uint32_t
by_folding(uint32_t crc, const __m256i *data, size_t rows)
{
    /* x^(2048 + 32) and x^(2048 - 32) modulo the polynomial, reflected: one row's distance. */
    const __m256i factors = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x1322d1430, 0x11542778a));
    __m256i row[LANES];
    for (size_t i = 0; i < LANES; i++)
        row[i] = _mm256_loadu_si256(data + i);
    row[0] ^= _mm256_set_epi64x(0, 0, 0, (uint32_t)~crc);
    while (--rows) {
        data += LANES;
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES; i++)
            row[i] = _mm256_clmulepi64_epi128(row[i], factors, 0x00) ^
                     _mm256_clmulepi64_epi128(row[i], factors, 0x11) ^ _mm256_loadu_si256(data + i);
    }
    return by_library(UINT32_MAX, row, ROW);
}
#endif

uint32_t ferry_crc32(uint32_t crc, const void *data, size_t size)
{
#ifdef __x86_64__
    if (size >= SMALLEST_FOLDED && folding_is_faster()) {
        const size_t tail = size % ROW;
        return by_library(by_folding(crc, data, size / ROW), (const char *)data + size - tail,
                          tail);
    }
#endif
    return by_library(crc, data, size);
}

uint32_t ferry_crc32_combine(uint32_t first, uint32_t second, uint64_t second_size)
{
    return second_size ? (uint32_t)crc32_combine(first, second, (z_off_t)second_size)
                       : first ^ second;
}
