#include "tune/run.h"

#include <math.h>

#include "base/arithmetic.h"
#include "common/complain.h"
#include "common/progress.h"
#include "measure/children.h"
#include "measure/measure.h"
#include "os/wait.h"
#include "tune/experiment.h"
#include "tune/search.h"

#define SMALLEST_SIZE FERRY_MIB
#define LARGEST_SIZE (1024 * FERRY_MIB)
/* Long enough to fill any queue, and short enough for a hundred in the usual time. */
#define TRIAL_SECONDS 0.15
#define BYTES_WRITTEN_A_SECOND 2147483648.0
enum { USUAL_TRIALS = 100, FEWEST_TRIALS = 16, PROBE_GROWTH = 8 };

typedef struct session {
    tune_record *record;
    int64_t start_ns;
    double trial_seconds; /* The latest, with all that goes before it. */
    experiment *running;
} session;

static double elapsed(const session *self)
{
    return (double)(ferry_now_ns() - self->start_ns) / 1e9;
}

static uint64_t file_bytes(const workload *work)
{
    return work->size_bytes * work->processes;
}

static uint64_t bytes_written_by_a_trial(const tune_record *record)
{
    const workload *work = &record->work;
    return record->measures[OPERATION_WRITE] ? file_bytes(work) * work->loops : 0;
}

/* Seconds that a trial takes for each byte of --size, going by a transfer of this size. */
static int probe(tune_record *record, uint64_t size, double *seconds_per_byte)
{
    workload work = record->work;
    work.size_bytes = size;
    work.loops = 1;
    work.warm_up_loops = 1;
    measurement result;
    int status = measure(&work, &result);
    record->written_bytes += 2 * file_bytes(&work);
    *seconds_per_byte = 0;
    for (operation which = 0; which < OPERATION_COUNT && status == STATUS_OK; which++)
        if (record->measures[which])
            *seconds_per_byte += record->work.loops * work.processes /
                                 (result.operations[which].gb_per_s.median * 1e9);
    measurement_free(&result);
    return status;
}

/* Probes grow from a size that a slow drive gets through quickly. */
static int choose_size(tune_record *record)
{
    workload *work = &record->work;
    const double trials = fmax(USUAL_TRIALS, record->time_limit_seconds / TRIAL_SECONDS);
    const double writes = record->measures[OPERATION_WRITE] ? trials * work->loops : FEWEST_TRIALS;
    const double most = fmin((double)LARGEST_SIZE * (double)work->directory_count,
                             (double)record->write_limit_bytes / writes / work->processes);
    double size = most;
    for (uint64_t tried = SMALLEST_SIZE; (double)tried < size; tried *= PROBE_GROWTH) {
        double seconds_per_byte;
        int status = probe(record, tried, &seconds_per_byte);
        if (status != STATUS_OK)
            return status;
        size = fmin(most, record->time_limit_seconds / trials / seconds_per_byte);
    }
    /* A round figure, which the largest blocks divide if it can hold some. */
    const uint64_t unit = size >= (double)(64 * FERRY_MIB) ? 16 * FERRY_MIB : SMALLEST_SIZE;
    work->size_bytes = size < (double)unit ? unit : (uint64_t)size / unit * unit;
    return STATUS_OK;
}

static uint64_t least_search_bytes(const tune_record *record)
{
    const double files = (double)file_bytes(&record->work);
    const double trials = record->measures[OPERATION_WRITE] ? FEWEST_TRIALS : 0;
    const double needed = (double)record->written_bytes + files * (1 + trials * record->work.loops);
    return (uint64_t)fmin(needed, 0x1p63);
}

static int check_write_limit(const tune_record *record)
{
    const uint64_t needed = least_search_bytes(record);
    if (needed <= record->write_limit_bytes)
        return STATUS_OK;
    return complain(STATUS_USAGE,
                    "a search at this size writes at least %s, but --max-written is %s: raise "
                    "that, or lower --size",
                    text_of_size(needed).text, text_of_size(record->write_limit_bytes).text);
}

static double spent(void *context)
{
    const session *self = context;
    const tune_record *record = self->record;
    return fmax((elapsed(self) + self->trial_seconds) / record->time_limit_seconds,
                (double)(record->written_bytes + bytes_written_by_a_trial(record)) /
                    (double)record->write_limit_bytes);
}

static bool run_trial(void *context, trial *next)
{
    session *self = context;
    tune_record *record = self->record;
    const ferry_engine_options options = setting_options(&next->tried, &record->work.engine);
    const double start = elapsed(self);
    timing taken;
    if (!experiment_time(self->running, &options, record->measures, &taken)) {
        if (!record->trial_count)
            child_fail("cannot start an engine for every process and directory");
        return false;
    }

    const double gigabytes = (double)file_bytes(&record->work) * record->work.loops / 1e9;
    double all_gigabytes = 0, all_seconds = 0;
    for (operation which = 0; which < OPERATION_COUNT; which++) {
        next->speed.of[which] = record->measures[which] ? gigabytes / taken.seconds[which] : NAN;
        all_gigabytes += record->measures[which] ? gigabytes : 0;
        all_seconds += taken.seconds[which];
    }
    next->speed.overall = all_gigabytes / all_seconds;
    next->ended_seconds = elapsed(self);
    self->trial_seconds = next->ended_seconds - start;
    record->written_bytes += bytes_written_by_a_trial(record);
    record->cold &= taken.cold;
    return true;
}

static void lead(experiment *running, void *context)
{
    session *self = context;
    self->running = running;
    tune_search(self->record, &(trial_runner){run_trial, spent, self});
}

static void show_progress(void *context)
{
    const session *self = context;
    const tune_record *record = self->record;
    double done = fmax(elapsed(self) / record->time_limit_seconds,
                       (double)record->written_bytes / (double)record->write_limit_bytes);
    progress_show(fmin(done, 1), stage_name(record->stage));
}

int tune_run(tune_record *record)
{
    session self = {.record = record, .start_ns = ferry_now_ns()};
    if (!record->write_limit_bytes)
        record->write_limit_bytes =
            (uint64_t)fmax(BYTES_WRITTEN_A_SECOND * record->time_limit_seconds,
                           (double)least_search_bytes(record));
    measurement defaults = {0};
    int status = measure_resolve_engine(&record->work, &defaults);
    if (status == STATUS_OK && !record->work.size_bytes)
        status = choose_size(record);
    if (status == STATUS_OK)
        status = check_write_limit(record);
    if (status != STATUS_OK)
        return status;

    grid_complete(&record->space, &record->work.engine, &defaults.engine);
    record->cold = true;
    record->written_bytes += file_bytes(&record->work);
    status = experiment_run(&record->work, defaults.engine.staging_bytes,
                            &(experiment_plan){lead, show_progress, &self});
    record->seconds = elapsed(&self);
    return status;
}
