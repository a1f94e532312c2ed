#include "optim/kernels/kernel.h"

#include "optim/kernels/square_root.h"

static double power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}

ferry_coefficients ferry_coefficients_of(const ferry_adamw_update *update)
{
    const double scale = update->gradient_scale == 0 ? 1 : update->gradient_scale;
    return (ferry_coefficients){
        .gradient_factor = (float)((update->flags & FERRY_ADAMW_MAXIMIZE ? -1 : 1) / scale),
        .decay = (float)(1 - update->learning_rate * update->weight_decay),
        .beta1 = (float)update->beta1,
        .rest_of_beta1 = (float)(1 - update->beta1),
        .beta2 = (float)update->beta2,
        .rest_of_beta2 = (float)(1 - update->beta2),
        .root_correction = ferry_square_root((float)(1 / (1 - power(update->beta2, update->step)))),
        .epsilon = (float)update->epsilon,
        .step_size = (float)(update->learning_rate / (1 - power(update->beta1, update->step))),
    };
}
