#include "rig.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "complain.h"
#include "crew.h"
#include "lane.h"
#include "room.h"

/* In shared memory. The first lane conducts, and the others follow its orders. */
struct rig {
    scoreboard *board;
    const experiment *plan;
    lane *conductor;

    bool is_over;
    ferry_engine_options options;
    bool measures[OPERATION_COUNT];
    atomic_bool lacks_an_engine;
};

static void meet(rig *bench)
{
    pthread_barrier_wait(&bench->board->barrier);
}

static void transfer(const rig *bench, lane *self)
{
    const workload *work = bench->board->work;
    if (work->unaligned || work->gpu) /* A new engine's staging memory is yet to be touched. */
        lane_read(self, WARM_UP_LOOP);
    for (unsigned loop = WARM_UP_LOOP + 1; loop <= work->loops; loop++) {
        if (bench->measures[OPERATION_WRITE] && work->validate)
            lane_refill(self);
        if (bench->measures[OPERATION_WRITE])
            lane_write(self, loop);
        if (bench->measures[OPERATION_READ])
            lane_read(self, loop);
    }
}

/* Returns false if the order was to stop. */
static bool follow_order(rig *bench, lane *self)
{
    meet(bench);
    if (bench->is_over)
        return false;
    if (!lane_restart_engine(self, &bench->options))
        bench->lacks_an_engine = true;
    meet(bench);
    if (!bench->lacks_an_engine)
        transfer(bench, self);
    meet(bench);
    return true;
}

bool rig_time(rig *bench, const ferry_engine_options *options, const bool measures[OPERATION_COUNT],
              timing *taken)
{
    bench->options = *options;
    memcpy(bench->measures, measures, sizeof bench->measures);
    bench->lacks_an_engine = false;
    follow_order(bench, bench->conductor);
    if (bench->lacks_an_engine)
        return false;

    const workload *work = bench->board->work;
    const size_t lanes = workload_lanes(work);
    *taken = (timing){.cold = true};
    for (operation which = 0; which < OPERATION_COUNT; which++)
        for (unsigned loop = WARM_UP_LOOP + 1; measures[which] && loop <= work->loops; loop++) {
            const sample *samples = scoreboard_samples(bench->board, loop, which);
            const sample span = span_of(samples, lanes);
            taken->seconds[which] += (double)(span.end_ns - span.start_ns) / 1e9;
            for (size_t i = 0; i < lanes; i++)
                taken->cold &= samples[i].cold;
        }
    return true;
}

static void serve(lane *self, size_t index, void *context)
{
    rig *bench = context;
    lane_refill(self);
    lane_write(self, WARM_UP_LOOP);
    if (index == 0) {
        bench->conductor = self;
        bench->plan->conduct(bench, bench->plan->context);
        bench->is_over = true;
    }
    while (follow_order(bench, self)) {
    }
}

static void run_process(void *context, unsigned process)
{
    rig *bench = context;
    lanes_run(bench->board, process, serve, bench);
}

static void show_progress(void *context)
{
    const experiment *plan = ((const rig *)context)->plan;
    plan->show_progress(plan->context);
}

int rig_run(const workload *work, uint64_t staging_bytes, const experiment *plan)
{
    int status = room_check(work, staging_bytes);
    if (status != STATUS_OK)
        return status;
    rig *bench =
        mmap(NULL, sizeof *bench, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (bench == MAP_FAILED)
        return complain(STATUS_FAILED, "cannot share memory with workers: %s", strerror(errno));

    bench->plan = plan;
    status = scoreboard_create(work, &bench->board);
    if (status == STATUS_OK) {
        status = crew_run(&(crew_job){work->processes, run_process, show_progress, bench});
        scoreboard_free(bench->board);
    }
    munmap(bench, sizeof *bench);
    return status;
}
