#include "os/process.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "os/affinity.h"

enum { STACK_BYTES = 1 << 20 };

int ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    /* These come from the thread's own faults, and crash reporters need to see them. */
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSYS);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    cpu_set_t processors;
    if (ferry_affinity_before_openmp(&processors))
        pthread_attr_setaffinity_np(&attributes, sizeof processors, &processors);

    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, &attributes, run, argument);
    if (error == EINVAL || error == EPERM) {
        /* The program's thread-local data needs a larger stack, or those processors are denied. */
        error = pthread_create(thread, NULL, run, argument);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    pthread_attr_destroy(&attributes);
    if (!error)
        pthread_setname_np(*thread, name);
    return -error;
}

unsigned ferry_processor_count(void)
{
    cpu_set_t allowed;
    long count = ferry_affinity_before_openmp(&allowed) ||
                         sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (unsigned)count : 1;
}

bool ferry_kernel_at_least(long major, long minor)
{
    struct utsname system;
    if (uname(&system) < 0)
        return false;
    char *rest;
    long found = strtol(system.release, &rest, 10);
    return found > major || (found == major && *rest && strtol(rest + 1, NULL, 10) >= minor);
}

uint64_t ferry_file_size_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

bool ferry_address_is_usable(void *address, bool for_storing)
{
    /* The kernel ORs zero into the word, or compares it, and says EFAULT where we would crash. */
    uint32_t nobody = 0;
    char *word = (char *)address - (uintptr_t)address % sizeof nobody;
    long rc = for_storing ? syscall(SYS_futex, &nobody, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                                    FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 1))
                          : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &nobody, 1);
    return rc >= 0 || errno != EFAULT;
}
