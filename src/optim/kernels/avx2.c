#include "optim/kernels/kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
typedef __m256 floats;
typedef __m128i halves, bytes;
typedef uint32_t words __attribute__((vector_size(32)));

TARGET static inline floats root(floats x)
{
    return _mm256_sqrt_ps(x);
}

TARGET static inline floats larger(floats a, floats b)
{
    return _mm256_max_ps(a, b);
}

TARGET static inline floats choose_if_equal(floats a, floats b, floats yes, floats no)
{
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_EQ_OQ));
}

TARGET static inline floats from_bfloat16(halves h)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(h), 16));
}

TARGET static inline halves to_bfloat16(floats x)
{
    /* Rounding would carry some NaNs over into infinity or zero. */
    const floats quiet_nan = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fc00000));
    const __m256i bits = _mm256_castps_si256(choose_if_equal(x, x, x, quiet_nan));
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i nudge = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, nudge), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

TARGET static inline floats from_float16(halves h)
{
    return _mm256_cvtph_ps(h);
}

TARGET static inline halves to_float16(floats x)
{
    return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

TARGET static inline words from_bytes(bytes b)
{
    return (words)_mm256_cvtepu8_epi32(b);
}

TARGET static inline halves low_halves(words w)
{
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)w),
                            _mm256_extracti128_si256((__m256i)w, 1));
}

TARGET static inline bytes low_bytes(words w)
{
    const halves h = low_halves(w);
    return _mm_packus_epi16(h, h);
}

TARGET static inline words at_least(words a, words b)
{
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

TARGET static inline words at_most(words a, words b)
{
    return (words)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

#include "optim/kernels/codecs.h"

static bool runs_here(void)
{
    /* Not every compiler's __builtin_cpu_supports knows F16C. */
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

const ferry_kernel ferry_kernel_avx2 = {"avx2", runs_here, update, cast, codecs};
#endif
