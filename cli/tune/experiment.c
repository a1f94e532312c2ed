#include "tune/experiment.h"

#include <string.h>
#include <sys/mman.h>

#include "common/complain.h"
#include "measure/capacity.h"
#include "measure/children.h"
#include "measure/client.h"

/* In shared memory. The first client leads, and the others follow its orders. */
struct experiment {
    sample_table *table;
    const experiment_plan *plan;
    client *leader;

    bool is_over;
    ferry_engine_options options;
    bool measures[OPERATION_COUNT];
    atomic_bool lacks_an_engine;
};

static void wait_for_all(experiment *shared)
{
    pthread_barrier_wait(&shared->table->barrier);
}

static void transfer(const experiment *shared, client *self)
{
    const workload *work = shared->table->work;
    if (work->unaligned || work->gpu) /* A new engine's staging memory is yet to be touched. */
        client_read(self, WARM_UP_LOOP);
    for (unsigned loop = WARM_UP_LOOP + 1; loop <= work->loops; loop++) {
        if (shared->measures[OPERATION_WRITE] && work->validate)
            client_refill(self);
        if (shared->measures[OPERATION_WRITE])
            client_write(self, loop);
        if (shared->measures[OPERATION_READ])
            client_read(self, loop);
    }
}

/* Returns false if the order was to stop. */
static bool follow_order(experiment *shared, client *self)
{
    wait_for_all(shared);
    if (shared->is_over)
        return false;
    if (!client_restart_engine(self, &shared->options))
        shared->lacks_an_engine = true;
    wait_for_all(shared);
    if (!shared->lacks_an_engine)
        transfer(shared, self);
    wait_for_all(shared);
    return true;
}

bool experiment_time(experiment *shared, const ferry_engine_options *options,
                     const bool measures[OPERATION_COUNT], timing *taken)
{
    shared->options = *options;
    memcpy(shared->measures, measures, sizeof shared->measures);
    shared->lacks_an_engine = false;
    follow_order(shared, shared->leader);
    if (shared->lacks_an_engine)
        return false;

    const workload *work = shared->table->work;
    const size_t clients = workload_clients(work);
    *taken = (timing){.cold = true};
    for (operation which = 0; which < OPERATION_COUNT; which++)
        for (unsigned loop = WARM_UP_LOOP + 1; measures[which] && loop <= work->loops; loop++) {
            const sample *samples = samples_of(shared->table, loop, which);
            const sample span = span_of(samples, clients);
            taken->seconds[which] += (double)(span.end_ns - span.start_ns) / 1e9;
            for (size_t i = 0; i < clients; i++)
                taken->cold &= samples[i].cold;
        }
    return true;
}

static void serve(client *self, size_t index, void *context)
{
    experiment *shared = context;
    client_refill(self);
    client_write(self, WARM_UP_LOOP);
    if (index == 0) {
        shared->leader = self;
        shared->plan->lead(shared, shared->plan->context);
        shared->is_over = true;
    }
    while (follow_order(shared, self)) {
    }
}

static void run_process(void *context, unsigned process)
{
    experiment *shared = context;
    clients_run(shared->table, process, serve, shared);
}

static void show_progress(void *context)
{
    const experiment_plan *plan = ((const experiment *)context)->plan;
    plan->show_progress(plan->context);
}

int experiment_run(const workload *work, uint64_t staging_bytes, const experiment_plan *plan)
{
    int status = capacity_check(work, staging_bytes);
    if (status != STATUS_OK)
        return status;
    experiment *shared = children_share(sizeof *shared);
    if (!shared)
        return STATUS_FAILED;

    shared->plan = plan;
    shared->table = sample_table_create(work);
    status = STATUS_FAILED;
    if (shared->table) {
        status =
            children_run(&(children_spec){work->processes, run_process, show_progress, shared});
        sample_table_free(shared->table);
    }
    munmap(shared, sizeof *shared);
    return status;
}
