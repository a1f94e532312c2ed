/* What an optimizer's step must give: the scalar kernel, on state that stays in memory. */
#ifndef TEST_ADAMW_MODEL_H
#define TEST_ADAMW_MODEL_H

#include "tensorferry.h"

/* Bytes that make count moderate numbers in each of the three types. Release with free(). */
char *random_numbers(size_t count, uint64_t seed);

void update_in_memory(const ferry_adamw_update *update, size_t count, void *values,
                      const void *gradient, float *const state[FERRY_ADAMW_PARTS]);

#endif
