/* One element at a time: the reference for the other kernels, and the end of each of their runs. */
#include "base/floats.h"
#include "optim/kernels/kernel.h"
#include "optim/kernels/square_root.h"

#define TARGET
typedef float floats;
typedef uint16_t halves;
typedef uint8_t bytes;
typedef uint32_t words __attribute__((vector_size(4)));

static inline floats root(floats x)
{
    return ferry_square_root(x);
}

static inline floats larger(floats a, floats b)
{
    return a > b ? a : b;
}

static inline floats choose_if_equal(floats a, floats b, floats yes, floats no)
{
    return a == b ? yes : no;
}

#define from_bfloat16 ferry_from_bfloat16
#define to_bfloat16 ferry_to_bfloat16
#define from_float16 ferry_from_float16
#define to_float16 ferry_to_float16

static inline words from_bytes(bytes b)
{
    return (words){b};
}

static inline halves low_halves(words w)
{
    return w[0];
}

static inline bytes low_bytes(words w)
{
    return w[0];
}

static inline words at_least(words a, words b)
{
    return (int32_t)a[0] < (int32_t)b[0] ? b : a;
}

static inline words at_most(words a, words b)
{
    return (int32_t)a[0] < (int32_t)b[0] ? a : b;
}

#include "optim/kernels/codecs.h"

static bool runs_here(void)
{
    return true;
}

const ferry_kernel ferry_kernel_scalar = {"scalar", runs_here, update, cast, codecs};
