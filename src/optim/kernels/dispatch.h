/* Choosing a kernel for this processor, and running it. */
#ifndef FERRY_OPTIM_KERNELS_DISPATCH_H
#define FERRY_OPTIM_KERNELS_DISPATCH_H

#include "optim/kernels/kernel.h"

/* Those built for this architecture, fastest first, ending with NULL. */
extern const ferry_kernel *const ferry_kernels[];

const ferry_kernel *ferry_kernel_best(void);

/* Update the whole run. */
void ferry_kernel_apply(const ferry_kernel *kernel, const ferry_kernel_run *run);

void ferry_kernel_cast(const ferry_kernel *kernel, const ferry_kernel_casting *casting);

#endif
