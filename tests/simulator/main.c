/* Usage: simulator COUNT [FIRST_SEED]. Runs in a folder of its own under the current one. */
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "chance.h"
#include "drive.h"
#include "turns.h"
#include "workloads.h"

enum { REPLAY_INTERVAL = 25, DESCRIPTORS_CHECKED = 64 };

static uint64_t open_descriptors(void)
{
    uint64_t set = 0;
    for (int fd = 0; fd < DESCRIPTORS_CHECKED; fd++)
        set |= (uint64_t)(fcntl(fd, F_GETFD) >= 0) << fd;
    return set;
}

static uint64_t run(uint64_t seed, uint64_t *faulty_runs)
{
    static void (*const workloads[])(ferry_engine *) = {overlapping_requests, overlapping_requests,
                                                        neighbouring_writers, sequential_writer,
                                                        swap_store,           optimizer_steps};
    const uint64_t descriptors = open_descriptors();
    chance_start(seed);
    turns_start();
    ferry_engine *engine = drive_start();
    workloads[below(sizeof workloads / sizeof *workloads)](engine);
    *faulty_runs += drive_has_failed();
    drive_end(engine);
    turns_end();
    unlink(PATH);
    require(open_descriptors() == descriptors, "a descriptor was left open");
    return chance_fingerprint();
}

static void make_turns_cheap(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
}

int main(int argc, char **argv)
{
    char folder[] = "simulator-XXXXXX";
    const uint64_t count = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    const uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
    if (!count) {
        fputs("usage: simulator COUNT [FIRST_SEED]\n", stderr);
        return 2;
    }
    if (!mkdtemp(folder) || chdir(folder) < 0) {
        perror(folder);
        return 1;
    }
    make_turns_cheap();
    uint64_t faulty_runs = 0, ignored = 0;
    for (uint64_t seed = first; seed < first + count; seed++) {
        const uint64_t course = run(seed, &faulty_runs);
        require(seed % REPLAY_INTERVAL || run(seed, &ignored) == course,
                "a replay took another course");
    }
    require(chdir("..") == 0 && rmdir(folder) == 0, "a file was left behind");
    printf("%" PRIu64 " seeds held, %" PRIu64 " of them on a drive that failed\n", count,
           faulty_runs);
    return 0;
}
