#include "optim/kernels/kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
typedef float32x4_t floats;
typedef uint16x4_t halves;
typedef uint8x8_t bytes;
typedef uint32_t words __attribute__((vector_size(16)));

static inline floats root(floats x)
{
    return vsqrtq_f32(x);
}

static inline floats larger(floats a, floats b)
{
    /* vmaxq treats NaN differently from the other kernels. */
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

static inline floats choose_if_equal(floats a, floats b, floats yes, floats no)
{
    return vbslq_f32(vceqq_f32(a, b), yes, no);
}

static inline floats from_bfloat16(halves h)
{
    return vreinterpretq_f32_u32(vshll_n_u16(h, 16));
}

static inline halves to_bfloat16(floats x)
{
    /* Rounding would carry some NaNs over into infinity or zero. */
    const floats quiet_nan = vreinterpretq_f32_u32(vdupq_n_u32(0x7fc00000));
    const uint32x4_t bits = vreinterpretq_u32_f32(choose_if_equal(x, x, x, quiet_nan));
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    return vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
}

static inline floats from_float16(halves h)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(h));
}

static inline halves to_float16(floats x)
{
    return vreinterpret_u16_f16(vcvt_f16_f32(x));
}

static inline words from_bytes(bytes b)
{
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(b)));
}

static inline halves low_halves(words w)
{
    return vmovn_u32((uint32x4_t)w);
}

static inline bytes low_bytes(words w)
{
    const halves h = low_halves(w);
    return vmovn_u16(vcombine_u16(h, h));
}

static inline words at_least(words a, words b)
{
    return (words)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

static inline words at_most(words a, words b)
{
    return (words)vminq_s32((int32x4_t)a, (int32x4_t)b);
}

#include "optim/kernels/codecs.h"

static bool runs_here(void)
{
    return true;
}

const ferry_kernel ferry_kernel_neon = {"neon", runs_here, update, cast, codecs};
#endif
