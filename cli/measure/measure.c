#include "measure/measure.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/complain.h"
#include "common/progress.h"
#include "measure/capacity.h"
#include "measure/children.h"
#include "measure/client.h"

#define NS_PER_SECOND 1e9
#define BYTES_PER_GIB 1073741824.0

/* Starting an engine once here settles the defaults, and finds options that can't work. */
int measure_resolve_engine(const workload *work, measurement *result)
{
    ferry_engine *engine = NULL;
    result->engine.struct_size = sizeof result->engine;
    int status = STATUS_OK;
    if (ferry_engine_create(&work->engine, &engine) < 0 ||
        ferry_engine_get_options(engine, &result->engine) < 0) {
        const ferry_error *error = ferry_last_error();
        status = complain(error->kind == FERRY_ERROR_ARGUMENT ? STATUS_USAGE : STATUS_FAILED,
                          "cannot start an engine: %s", error->message);
    } else {
        snprintf(result->backend, sizeof result->backend, "%s", result->engine.backend);
        result->engine.backend = result->backend;
        snprintf(result->fallback_reason, sizeof result->fallback_reason, "%s",
                 ferry_engine_fallback_reason(engine));
    }
    ferry_engine_free(engine);
    return status;
}

static void run_loops(client *self, size_t index, void *context)
{
    (void)index;
    const workload *work = ((const sample_table *)context)->work;
    for (unsigned done = 0; done < work->warm_up_loops + work->loops; done++) {
        unsigned loop = done < work->warm_up_loops ? WARM_UP_LOOP : done - work->warm_up_loops + 1;
        client_refill(self);
        client_write(self, loop);
        client_read(self, loop);
    }
}

static void run_process(void *table, unsigned process)
{
    clients_run(table, process, run_loops, table);
}

static void show_progress(void *context)
{
    sample_table *table = context;
    unsigned loops = table->work->loops;
    unsigned done = atomic_load(&table->transfers_done);
    unsigned warm_ups = table->work->warm_up_loops;
    unsigned loops_done = done / OPERATION_COUNT;
    unsigned loop = loops_done < warm_ups ? WARM_UP_LOOP : loops_done - warm_ups + 1;

    char activity[48];
    if (loop == WARM_UP_LOOP)
        snprintf(activity, sizeof activity, "warming up");
    else if (loop > loops)
        snprintf(activity, sizeof activity, "finishing");
    else
        snprintf(activity, sizeof activity, "loop %u of %u: %s", loop, loops,
                 done % OPERATION_COUNT ? "reading" : "writing");
    progress_show((double)done / ((warm_ups + loops) * OPERATION_COUNT), activity);
}

static double cpu_seconds_of(const workload *work, const sample *samples)
{
    uint64_t cpu_ns = 0;
    for (size_t process = 0; process < work->processes; process++) {
        sample span = span_of(samples + process * work->directory_count, work->directory_count);
        cpu_ns += span.cpu_end_ns - span.cpu_start_ns;
    }
    return (double)cpu_ns / NS_PER_SECOND;
}

static int summarize(sample_table *table, operation which, figures *out)
{
    const workload *work = table->work;
    size_t clients = workload_clients(work);
    double loop_bytes = (double)work->size_bytes * work->processes;
    out->loop_gb_per_s = calloc(work->loops, sizeof(double));
    double *values = calloc(work->loops * clients, sizeof(double));
    if (!out->loop_gb_per_s || !values) {
        free(values);
        return complain(STATUS_FAILED, "%s", strerror(ENOMEM));
    }

    double cpu_seconds = 0;
    out->cold = true;
    for (unsigned i = 0; i < work->loops; i++) {
        const sample *samples = samples_of(table, WARM_UP_LOOP + 1 + i, which);
        sample span = span_of(samples, clients);
        out->loop_gb_per_s[i] = loop_bytes / (double)(span.end_ns - span.start_ns);
        cpu_seconds += cpu_seconds_of(work, samples);
        for (size_t index = 0; index < clients; index++) {
            const sample *each = &samples[index];
            values[i * clients + index] = (double)(each->end_ns - each->start_ns) / NS_PER_SECOND;
            out->zero_copy_bytes += each->zero_copy_bytes;
            out->staged_bytes += each->staged_bytes;
            out->cached_bytes += each->cached_bytes;
            out->gds_bytes += each->gds_bytes;
            out->cold &= each->cold;
        }
    }
    out->cpu_seconds_per_gib = cpu_seconds / (loop_bytes * work->loops / BYTES_PER_GIB);
    out->latency_seconds = spread_of(values, work->loops * clients);
    memcpy(values, out->loop_gb_per_s, work->loops * sizeof(double));
    out->gb_per_s = spread_of(values, work->loops);
    free(values);
    return STATUS_OK;
}

int measure(const workload *work, measurement *result)
{
    *result = (measurement){0};
    int status = measure_resolve_engine(work, result);
    if (status == STATUS_OK)
        status = capacity_check(work, result->engine.staging_bytes);
    if (status != STATUS_OK)
        return status;

    sample_table *table = sample_table_create(work);
    if (!table)
        return STATUS_FAILED;
    status = children_run(&(children_spec){.processes = work->processes,
                                           .work = run_process,
                                           .show_progress = show_progress,
                                           .context = table});
    for (operation which = 0; which < OPERATION_COUNT && status == STATUS_OK; which++)
        status = summarize(table, which, &result->operations[which]);
    sample_table_free(table);
    return status;
}

void measurement_free(measurement *result)
{
    for (operation which = 0; which < OPERATION_COUNT; which++)
        free(result->operations[which].loop_gb_per_s);
}
