#include "optim/kernels/dispatch.h"

const ferry_kernel *const ferry_kernels[] = {
#if defined(__x86_64__)
    &ferry_kernel_avx512, &ferry_kernel_avx2,
#elif defined(__aarch64__)
    &ferry_kernel_neon,
#endif
    &ferry_kernel_scalar, NULL};

const ferry_kernel *ferry_kernel_best(void)
{
    for (const ferry_kernel *const *kernel = ferry_kernels; *kernel; kernel++)
        if ((*kernel)->runs_here())
            return *kernel;
    return &ferry_kernel_scalar;
}

void ferry_kernel_apply(const ferry_kernel *kernel, const ferry_kernel_run *run)
{
    ferry_kernel_scalar.update(run, kernel->update(run, 0));
}

void ferry_kernel_cast(const ferry_kernel *kernel, const ferry_kernel_casting *casting)
{
    ferry_kernel_scalar.cast(casting, kernel->cast(casting, 0));
}
