#include "support/adamw_model.h"

#include <stdlib.h>
#include <string.h>

#include "optim/kernels/dispatch.h"
#include "support/random.h"

char *random_numbers(size_t count, uint64_t seed)
{
    uint16_t *halves = calloc(2 * count + 1, sizeof *halves);
    fill_random(halves, 2 * count * sizeof *halves, seed);
    for (size_t i = 0; i < 2 * count; i++)
        halves[i] = 0x3c00 | (halves[i] & 0x83ff);
    return (char *)halves;
}

void update_in_memory(const ferry_adamw_update *update, size_t count, void *values,
                      const void *gradient, float *const state[FERRY_ADAMW_PARTS])
{
    ferry_kernel_run run = {.count = count,
                            .values = values,
                            .gradient = gradient,
                            .value_type = update->value_type,
                            .gradient_type = update->gradient_type,
                            .coefficients = ferry_coefficients_of(update)};
    memcpy(run.state, state, sizeof run.state);
    if (!(update->flags & FERRY_ADAMW_AMSGRAD))
        run.state[FERRY_ADAMW_MAX_EXP_AVG_SQ] = NULL;
    if (update->value_type == FERRY_FLOAT32)
        run.state[FERRY_ADAMW_MASTER_WEIGHT] = NULL;
    ferry_kernel_apply(&ferry_kernel_scalar, &run);
}
