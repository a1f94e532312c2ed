/* Put before kernel_avx512.c, this runs its intrinsics through SIMDe on an AVX2 processor. */
#ifndef TEST_EMULATED_AVX512_H
#define TEST_EMULATED_AVX512_H

#define FERRY_EMULATED_AVX512
#define TARGET
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

/* SIMDe 0.7 lacks these conversions. Each is lane by lane, so two halves make a whole. */

static inline __m512 emulated_cvtph_ps(__m256i h)
{
    const __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(h)),
                             _mm256_cvtph_ps(_mm256_extracti128_si256(h, 1))};
    __m512 whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

static inline __m512i emulated_cvtepu16_epi32(__m256i h)
{
    const __m256i parts[2] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(h)),
                              _mm256_cvtepu16_epi32(_mm256_extracti128_si256(h, 1))};
    __m512i whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

static inline __m256i emulated_cvtepi32_epi16(__m512i x)
{
    uint32_t wide[16];
    uint16_t narrow[16];
    memcpy(wide, &x, sizeof wide);
    for (int i = 0; i < 16; i++)
        narrow[i] = (uint16_t)wide[i];
    return _mm256_loadu_si256((const void *)narrow);
}

static inline __m512i emulated_cvtepu8_epi32(__m128i b)
{
    return emulated_cvtepu16_epi32(_mm256_cvtepu8_epi16(b));
}

static inline __m128i emulated_cvtepi32_epi8(__m512i x)
{
    uint32_t wide[16];
    uint8_t narrow[16];
    memcpy(wide, &x, sizeof wide);
    for (int i = 0; i < 16; i++)
        narrow[i] = (uint8_t)wide[i];
    return _mm_loadu_si128((const void *)narrow);
}

static inline __m256 half_of(__m512 x, int which)
{
    __m256 parts[2];
    memcpy(parts, &x, sizeof parts);
    return parts[which];
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, rounding)                                                               \
    _mm256_set_m128i(_mm256_cvtps_ph(half_of(x, 1), rounding),                                     \
                     _mm256_cvtps_ph(half_of(x, 0), rounding))
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8

#endif
