#include "memory/copy.h"

#include <string.h>

#include "base/arithmetic.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SMALLEST_STREAMED_PART (8 * FERRY_KIB)
#define SMALLEST_STREAMED_WHOLE FERRY_MIB
enum { LINE = 64 };

__attribute__((target("avx"))) static void stream_lines(char *to, const char *from, size_t size)
{
    for (size_t at = 0; at < size; at += LINE) {
        const __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        const __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + LINE / 2));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + LINE / 2), high);
    }
    _mm_sfence();
}

void ferry_copy(void *to, const void *from, size_t size, uint64_t whole_size)
{
    if (size < SMALLEST_STREAMED_PART || whole_size < SMALLEST_STREAMED_WHOLE ||
        !__builtin_cpu_supports("avx")) {
        memcpy(to, from, size);
        return;
    }
    const size_t head = ferry_align_up((uintptr_t)to, LINE) - (uintptr_t)to;
    const size_t tail = head + ferry_align_down(size - head, LINE);
    memcpy(to, from, head);
    stream_lines((char *)to + head, (const char *)from + head, tail - head);
    memcpy((char *)to + tail, (const char *)from + tail, size - tail);
}

#else

/* Arm cores notice a run of whole-line stores and stream it by themselves. */
void ferry_copy(void *to, const void *from, size_t size, uint64_t whole_size)
{
    (void)whole_size;
    memcpy(to, from, size);
}

#endif
