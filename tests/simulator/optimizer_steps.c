/* AdamW steps against the same steps in memory. After a failure it must refuse until reset. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "chance.h"
#include "checks.h"
#include "drive.h"
#include "support/adamw_model.h"
#include "workloads.h"

/* Added one by one, each is a chunk of its own, and together they overfill the ring. */
enum { PARAMETERS = 10, STEPS = 3 };

typedef struct parameter {
    uint64_t size;
    ferry_adamw_update update;
    char *expected_values;
    float *expected_state[FERRY_ADAMW_PARTS];
} parameter;

static void add(parameter *self, ferry_adamw *adamw, size_t number)
{
    self->size = one_in(100) ? 65536 + below(9) : below(2000);
    ferry_adamw_update *update = &self->update;
    *update = (ferry_adamw_update){.struct_size = sizeof *update,
                                   .parameter = number,
                                   .learning_rate = 0.01,
                                   .beta1 = 0.9,
                                   .beta2 = 0.99,
                                   .epsilon = 1e-8};
    update->value_type = (ferry_float_type)below(3);
    update->gradient_type = (ferry_float_type)below(3);
    update->flags = one_in(3) ? FERRY_ADAMW_AMSGRAD : 0;
    const uint64_t values = below(UINT64_MAX);
    update->values = random_numbers(self->size, values);
    update->gradient = random_numbers(self->size, values + 1);
    self->expected_values = random_numbers(self->size, values);
    for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
        self->expected_state[part] = calloc(self->size + 1, sizeof(float));
    require(ferry_adamw_add(adamw, &self->size, 1, update->value_type, update->flags) == 0,
            "a parameter was refused");
}

static void start_over(ferry_adamw *adamw, parameter *all)
{
    require(ferry_adamw_step(adamw, &all->update, 1, NULL) == -ENOTRECOVERABLE,
            "a step followed one that was half done");
    require(ferry_adamw_reset(adamw) == 0, "resetting failed");
    for (parameter *each = all; each < all + PARAMETERS; each++) {
        memcpy(each->expected_values, each->update.values, each->size * sizeof(float));
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            memset(each->expected_state[part], 0, each->size * sizeof(float));
    }
}

static void step(ferry_adamw *adamw, parameter *all)
{
    ferry_adamw_update updates[PARAMETERS];
    size_t count = 0;
    for (parameter *each = all; each < all + PARAMETERS; each++) {
        each->update.step++;
        if (one_in(5))
            continue;
        updates[count++] = each->update;
        update_in_memory(&each->update, each->size, each->expected_values, each->update.gradient,
                         each->expected_state);
    }
    if (!worked(ferry_adamw_step(adamw, updates, count, NULL), "a step"))
        start_over(adamw, all);
    for (parameter *each = all; each < all + PARAMETERS; each++)
        require(memcmp(each->update.values, each->expected_values, each->size * sizeof(float)) == 0,
                "parameter %td has the wrong values", each - all);
}

static void check_state(ferry_adamw *adamw, const parameter *self)
{
    const size_t size = self->size * sizeof(float);
    const ferry_adamw_part part = (ferry_adamw_part)below(FERRY_ADAMW_PARTS);
    const ferry_adamw_range range = {malloc(size + 1),       0,    self->size,
                                     self->update.parameter, part, 0};
    if (worked(ferry_adamw_read(adamw, &range, 1, NULL), "reading state"))
        require(memcmp(range.data, self->expected_state[part], size) == 0, "the state is wrong");
    free(range.data);
}

void optimizer_steps(ferry_engine *engine)
{
    ferry_store *store;
    ferry_adamw *adamw;
    const ferry_adamw_options options = {sizeof options, 1, 1 + (uint32_t)below(3), 0};
    require(ferry_store_create(engine, (const char *[]){"."}, 1, NULL, &store) == 0 &&
                ferry_adamw_create(store, &options, &adamw) == 0,
            "the optimizer does not start");
    parameter all[PARAMETERS];
    for (size_t i = 0; i < PARAMETERS; i++)
        add(&all[i], adamw, i);
    for (int i = 0; i < STEPS; i++) {
        if (i == STEPS - 1)
            drive_stop_failing();
        step(adamw, all);
        check_state(adamw, &all[below(PARAMETERS)]);
    }
    ferry_adamw_free(adamw);
    ferry_store_free(store);
    for (parameter *each = all; each < all + PARAMETERS; each++) {
        free(each->update.values);
        free((void *)each->update.gradient);
        free(each->expected_values);
        for (int part = 0; part < FERRY_ADAMW_PARTS; part++)
            free(each->expected_state[part]);
    }
}
