#include "optim/kernels/kernel.h"

#ifdef __x86_64__
/* The kernel check brings its own intrinsics, to run this file on any processor. */
#ifndef FERRY_EMULATED_AVX512
#include <immintrin.h>
#define TARGET __attribute__((target("avx512f")))
#endif
typedef __m512 floats;
typedef __m256i halves;
typedef __m128i bytes;
typedef uint32_t words __attribute__((vector_size(64)));

TARGET static inline floats root(floats x)
{
    return _mm512_sqrt_ps(x);
}

TARGET static inline floats larger(floats a, floats b)
{
    return _mm512_max_ps(a, b);
}

TARGET static inline floats choose_if_equal(floats a, floats b, floats yes, floats no)
{
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ), no, yes);
}

TARGET static inline floats from_bfloat16(halves h)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(h), 16));
}

TARGET static inline halves to_bfloat16(floats x)
{
    /* Rounding would carry some NaNs over into infinity or zero. */
    const floats quiet_nan = _mm512_castsi512_ps(_mm512_set1_epi32(0x7fc00000));
    const __m512i bits = _mm512_castps_si512(choose_if_equal(x, x, x, quiet_nan));
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i nudge = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
    return _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_add_epi32(bits, nudge), 16));
}

TARGET static inline floats from_float16(halves h)
{
    return _mm512_cvtph_ps(h);
}

TARGET static inline halves to_float16(floats x)
{
    return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

TARGET static inline words from_bytes(bytes b)
{
    return (words)_mm512_cvtepu8_epi32(b);
}

TARGET static inline halves low_halves(words w)
{
    return _mm512_cvtepi32_epi16((__m512i)w);
}

TARGET static inline bytes low_bytes(words w)
{
    return _mm512_cvtepi32_epi8((__m512i)w);
}

TARGET static inline words at_least(words a, words b)
{
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

TARGET static inline words at_most(words a, words b)
{
    return (words)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

#include "optim/kernels/codecs.h"

static bool runs_here(void)
{
    return __builtin_cpu_supports("avx512f");
}

const ferry_kernel ferry_kernel_avx512 = {"avx512", runs_here, update, cast, codecs};
#endif
