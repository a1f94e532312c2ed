/* A step: check the updates, cut them into pieces, and share each chunk among the threads. */
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sized.h"
#include "optim/adamw.h"
#include "os/parallel.h"

/* One thread's turn: long enough to be worth waking it. */
#define SLICE_ELEMENTS 32768

typedef struct step {
    const ferry_kernel *kernel;
    ferry_adamw_update *updates;
    ferry_adamw_hooks hooks;
    ferry_parallel parallel;
} step;

/* Neighbouring pieces that are updated together. */
typedef struct batch {
    const step *step;
    const ferry_visit *visit;
    const ferry_piece *pieces;
    size_t count;
    /* If not NULL, what the fetch hook gave for the only piece. */
    void *values;
    const void *gradient;
} batch;

/* Update the elements of a piece that lie between two offsets in its chunk. */
static void update_between(const batch *work, const ferry_piece *piece, size_t begin, size_t end)
{
    const ferry_adamw_update *update = &work->step->updates[piece->owner];
    char *values = work->values ? work->values : update->values;
    const char *gradient = work->values ? work->gradient : update->gradient;
    const uint64_t skipped = begin - piece->offset + (work->values ? 0 : piece->first);
    const ferry_encoding *encoding = work->visit->encoding;
    ferry_encoded_run run = {
        .encoding = encoding,
        .first = piece->first + (begin - piece->offset),
        .step = update->step,
        .plain = {.count = end - begin,
                  .values = values + skipped * ferry_float_size(update->value_type),
                  .gradient = gradient + skipped * ferry_float_size(update->gradient_type),
                  .value_type = update->value_type,
                  .gradient_type = update->gradient_type,
                  .coefficients = ferry_coefficients_of(update)}};
    const size_t padded = ferry_align_up(end - begin, encoding->alignment);
    for (unsigned part = 0; part < FERRY_ADAMW_PARTS; part++) {
        if (!(piece->parts >> part & 1))
            continue;
        const ferry_format format = encoding->formats[part];
        run.stored[part] = (char *)work->visit->state[part] + ferry_format_bytes(format, begin);
        if (update->flags & FERRY_ADAMW_FORGET)
            memset(run.stored[part], 0, ferry_format_bytes(format, padded));
    }
    ferry_encoded_update(work->step->kernel, &run);
}

static void update_slice(void *context, size_t index)
{
    const batch *work = context;
    const size_t slice = work->pieces->offset + index * SLICE_ELEMENTS;
    for (size_t i = 0; i < work->count && work->pieces[i].offset < slice + SLICE_ELEMENTS; i++) {
        const ferry_piece *piece = &work->pieces[i];
        const size_t begin = ferry_max(slice, piece->offset);
        const size_t end = ferry_min(slice + SLICE_ELEMENTS, piece->offset + piece->count);
        if (begin < end)
            update_between(work, piece, begin, end);
    }
}

static void update_batch(step *self, batch *work)
{
    const ferry_piece *last = &work->pieces[work->count - 1];
    const size_t span = last->offset + last->count - work->pieces->offset;
    ferry_parallel_for(&self->parallel, update_slice, work,
                       (span + SLICE_ELEMENTS - 1) / SLICE_ELEMENTS);
}

static int update_fetched(step *self, batch *work)
{
    const ferry_adamw_hooks *hooks = &self->hooks;
    const ferry_piece *piece = work->pieces;
    int rc = hooks->fetch(hooks->context, piece->owner, piece->first, piece->count, &work->values,
                          &work->gradient);
    if (rc < 0)
        return ferry_errno_error(rc, NULL, "stopped by the fetch hook");
    if (!work->values || !work->gradient)
        return ferry_system_error(-EFAULT, NULL, "the fetch hook gave no memory");
    update_batch(self, work);
    rc = hooks->commit(hooks->context, piece->owner, piece->first, piece->count);
    return rc < 0 ? ferry_errno_error(rc, NULL, "stopped by the commit hook") : 0;
}

static int update_through_hooks(step *self, const ferry_visit *visit, ferry_piece rest)
{
    int rc = 0;
    while (rc == 0 && rest.count) {
        ferry_piece piece = rest;
        piece.count = ferry_min(rest.count, FERRY_ADAMW_FETCH_BOUNDARY -
                                                rest.first % FERRY_ADAMW_FETCH_BOUNDARY);
        rc = update_fetched(self,
                            &(batch){.step = self, .visit = visit, .pieces = &piece, .count = 1});
        rest.first += piece.count;
        rest.offset += piece.count;
        rest.count -= piece.count;
    }
    return rc;
}

static int update_chunk(void *context, const ferry_visit *visit)
{
    step *self = context;
    int rc = 0;
    for (size_t done = 0; rc == 0 && done < visit->piece_count;) {
        batch work = {.step = self, .visit = visit, .pieces = visit->pieces + done};
        while (done + work.count < visit->piece_count &&
               self->updates[work.pieces[work.count].owner].values)
            work.count++;
        if (work.count) {
            update_batch(self, &work);
        } else {
            work.count = 1;
            rc = update_through_hooks(self, visit, *work.pieces);
        }
        done += work.count;
    }
    return rc;
}

static int check_settings(const ferry_adamw_update *update)
{
    /* Schedulers overshoot zero by a rounding error, so only the betas have a range. */
    const struct {
        const char *name;
        double value;
        bool is_beta;
    } settings[] = {{"the learning rate", update->learning_rate, false},
                    {"beta1", update->beta1, true},
                    {"beta2", update->beta2, true},
                    {"epsilon", update->epsilon, false},
                    {"the weight decay", update->weight_decay, false},
                    {"the gradient scale", update->gradient_scale, false}};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        const double value = settings[i].value;
        if (settings[i].is_beta ? !(value >= 0 && value < 1) : !__builtin_isfinite(value))
            return ferry_argument_error(-EINVAL, NULL, "%s must be %s, not %g", settings[i].name,
                                        settings[i].is_beta ? "at least 0 and below 1" : "finite",
                                        value);
    }
    if (update->step == 0)
        return ferry_argument_error(-EINVAL, NULL, "steps count from 1");
    if (update->reserved)
        return ferry_argument_error(-EINVAL, NULL, "ferry_adamw_update.reserved must be zero");
    return 0;
}

static int plan_update(const ferry_adamw *adamw, const step *self, size_t index,
                       ferry_pieces *pieces)
{
    const ferry_adamw_update *update = &self->updates[index];
    int rc, parts;
    if ((rc = ferry_adamw_check_parameter(adamw, update->parameter)) < 0 ||
        (rc = check_settings(update)) < 0 ||
        (rc = ferry_adamw_parts_for(update->gradient_type, 0)) < 0 ||
        (rc = parts = ferry_adamw_parts_for(update->value_type, update->flags)) < 0)
        return rc;
    const ferry_chunk_map *map = &adamw->pipeline.chunk_map;
    const uint64_t elements = map->parameters[update->parameter].elements;
    const bool is_reachable = update->values
                                  ? update->gradient != NULL
                                  : !update->gradient && self->hooks.fetch && self->hooks.commit;
    if (elements && !is_reachable)
        return ferry_argument_error(
            -EINVAL, NULL, "parameter %zu needs both values and a gradient, or neither and hooks",
            update->parameter);
    return ferry_chunk_map_cut(map, update->parameter, 0, elements, index, parts, pieces);
}

static int plan(const ferry_adamw *adamw, step *self, const ferry_adamw_update *given, size_t count,
                ferry_pieces *pieces)
{
    for (size_t i = 0; i < count; i++) {
        /* The caller's array has the stride of the caller's release. */
        const char *theirs = (const char *)given + i * given->struct_size;
        int rc = ferry_sized_import(&self->updates[i], sizeof *given, theirs, "ferry_adamw_update");
        if (rc < 0 || (rc = plan_update(adamw, self, i, pieces)) < 0)
            return rc;
    }
    ferry_pieces_sort(pieces);
    for (size_t i = 1; i < pieces->count; i++) {
        const size_t parameter = self->updates[pieces->items[i].owner].parameter;
        if (pieces->items[i].chunk == pieces->items[i - 1].chunk &&
            pieces->items[i].offset == pieces->items[i - 1].offset)
            return ferry_argument_error(-EINVAL, NULL, "parameter %zu is listed twice", parameter);
    }
    return 0;
}

static int plan_and_run(ferry_adamw *adamw, const ferry_adamw_update *updates, size_t count,
                        const ferry_adamw_hooks *hooks, bool only_plans)
{
    if (count && !updates)
        return ferry_argument_error(-EINVAL, NULL, "the array of updates is NULL");
    step self = {0};
    int rc = ferry_sized_import(&self.hooks, sizeof self.hooks, hooks, "ferry_adamw_hooks");
    if (rc < 0 || (rc = ferry_adamw_enter(adamw)) < 0)
        return rc;

    ferry_pieces pieces = {0};
    self.kernel = adamw->kernel;
    self.updates = calloc(ferry_max(count, 1), sizeof *self.updates);
    rc = self.updates ? plan(adamw, &self, updates, count, &pieces) : ferry_no_memory();
    if (rc == 0 && !only_plans) {
        ferry_parallel_init(&self.parallel, "ferry-adamw", adamw->threads);
        rc = ferry_adamw_run(adamw, &(ferry_pass){&pieces, update_chunk, &self, true, &self.hooks});
        ferry_parallel_destroy(&self.parallel);
    }
    free(self.updates);
    free(pieces.items);
    return ferry_adamw_leave(adamw, rc);
}

int ferry_adamw_step(ferry_adamw *adamw, const ferry_adamw_update *updates, size_t count,
                     const ferry_adamw_hooks *hooks)
{
    return plan_and_run(adamw, updates, count, hooks, false);
}

int ferry_adamw_check_step(ferry_adamw *adamw, const ferry_adamw_update *updates, size_t count,
                           const ferry_adamw_hooks *hooks)
{
    return plan_and_run(adamw, updates, count, hooks, true);
}
