/* doctor: what the kernel allows this process, and the default engine's settings. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorferry.h>

#include "common/kernel_files.h"
#include "common/near_miss.h"
#include "common/text.h"
#include "config/options.h"
#include "doctor/checks.h"

static const char out_of_resources[] =
    "Raise the limits on threads, open files and memory: ulimit -u, -n and -v, or the container's.";

static bool has_seccomp_filter(void)
{
    return kernel_number(AT_FDCWD, "/proc/self/status", "Seccomp:") == 2;
}

static const char *explain_uring(finding *found, int error)
{
    uint64_t disabled = kernel_number(AT_FDCWD, "/proc/sys/kernel/io_uring_disabled", "");
    if (strstr(found->summary, "liburing"))
        return "Install tensorferry's wheel, or install liburing-dev and build it again.";
    if (error == EPERM && (disabled == 2 || (disabled == 1 && geteuid() != 0))) {
        finding_say(found, "; kernel.io_uring_disabled is %u", (unsigned)disabled);
        return "The next backend is used. To allow io_uring: sysctl kernel.io_uring_disabled=0";
    }
    if (error != EPERM && error != EACCES && error != ENOSYS)
        return error == ENOMEM ? "Before Linux 5.12, rings count as locked memory: raise ulimit -l."
                               : out_of_resources;
    if (strstr(found->summary, "Linux 5.11") || (error == ENOSYS && !has_seccomp_filter()))
        return "The next backend is used. For io_uring, run Linux 5.11 or later, built with it.";
    if (!has_seccomp_filter())
        return "The next backend is used. SELinux or AppArmor may deny it: see the audit log.";
    finding_say(found, "; %sa seccomp filter %s it",
                error == ENOSYS ? "the kernel lacks it or " : "",
                error == ENOSYS ? "hides" : "probably denies");
    return "The next backend is used. Docker's default seccomp profile blocks io_uring: use one "
           "that allows io_uring_setup, io_uring_enter and io_uring_register.";
}

static const char *explain_aio(finding *found, int error)
{
    (void)found;
    if (error == EAGAIN)
        return "Other programs hold all of the system's AIO events: raise sysctl fs.aio-max-nr.";
    if (error == EPERM || error == ENOSYS)
        return "Run a kernel with CONFIG_AIO, and let the sandbox pass io_setup, io_submit, "
               "io_getevents and io_destroy.";
    return out_of_resources;
}

void check_backends(findings *all)
{
    static const struct {
        const char *name, *key, *title;
        const char *(*explain)(finding *found, int error); /* Returns the remedy. */
    } backends[] = {
        {"uring", "backend_uring", "io_uring", explain_uring},
        {"aio", "backend_aio", "Linux AIO", explain_aio},
        {"threads", "backend_threads", "thread pool", NULL},
    };
    bool has_faster = false;
    for (size_t i = 0; i < sizeof backends / sizeof *backends; i++) {
        finding *found = findings_add(all, backends[i].key, backends[i].title);
        const ferry_engine_options options = {.struct_size = sizeof options,
                                              .backend = backends[i].name};
        ferry_engine *engine = NULL;
        int rc = ferry_engine_create(&options, &engine);
        finding_bool(found, "available", rc == 0);
        finding_say(found, "%s", rc == 0 ? "available" : ferry_last_error()->reason);
        if (rc < 0)
            finding_judge(found, has_faster ? SEVERITY_NOTE : SEVERITY_WARNING,
                          backends[i].explain ? backends[i].explain(found, -rc) : out_of_resources);
        has_faster |= rc == 0;
        ferry_engine_free(engine);
    }
}

void check_huge_pages(findings *all)
{
    finding *found = findings_add(all, "huge_pages", "huge pages");
    kernel_text modes = kernel_field(AT_FDCWD, "/sys/kernel/mm/transparent_hugepage/enabled", "");
    char mode[16] = "";
    const char *chosen = strchr(modes.text, '[');
    if (chosen)
        snprintf(mode, sizeof mode, "%.*s", (int)strcspn(chosen + 1, "]"), chosen + 1);

    if (!chosen) {
        finding_say(found, "the kernel shows no transparent huge pages");
        finding_judge(found, SEVERITY_WARNING,
                      "Transfers cost more CPU. Run a kernel with CONFIG_TRANSPARENT_HUGEPAGE.");
    } else if (strcmp(mode, "never") == 0) {
        finding_say(found, "transparent huge pages are off");
        finding_judge(found, SEVERITY_WARNING,
                      "Transfers cost more CPU. As root: "
                      "echo madvise > /sys/kernel/mm/transparent_hugepage/enabled");
    } else if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) {
        finding_say(found, "transparent huge pages are off for this process");
        finding_judge(found, SEVERITY_WARNING,
                      "Transfers cost more CPU. Start from a parent that does not set "
                      "PR_SET_THP_DISABLE.");
    } else {
        finding_say(found, "transparent huge pages are on (%s)", mode);
    }
    finding_bool(found, "available", found->severity == SEVERITY_OK);
    finding_text(found, "mode", mode);
}

void check_locked_memory(findings *all)
{
    finding *found = findings_add(all, "locked_memory", "locked memory");
    struct rlimit limit;
    bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    finding_number(found, "limit_bytes", limited ? limit.rlim_cur : UINT64_MAX);
    if (!limited) {
        finding_say(found, "no limit");
        return;
    }
    finding_say(found, "limited to %s, which the engine does not need",
                text_of_size(limit.rlim_cur).text);
    finding_judge(found, SEVERITY_NOTE,
                  "Past the limit, DeepSpeed's pinned buffers stay unlocked. To lock them: "
                  "ulimit -l unlimited, or docker run --ulimit memlock=-1");
}

/* The library passes over a variable that it does not know, so a slip shows only here. */
static void name_variable(finding *found, const char *entry, const char *name)
{
    near_miss search = {.typed = name, .length = strcspn(name, "=")};
    for (size_t i = 0; ferry_option_name(i); i++)
        near_miss_offer(&search, ferry_option_name(i));
    near_miss_offer(&search, "settings");
    if (!search.best || !name[search.length] || !name[search.length + 1])
        return;

    char meant[32] = "";
    for (size_t i = 0; search.best[i]; i++)
        meant[i] = (char)toupper(search.best[i]);
    if (strlen(meant) == search.length && strncmp(meant, name, search.length) == 0) {
        finding_say(found, ", %s", entry);
        return;
    }
    finding_say(found, " (%s is ignored: did you mean TENSORFERRY_%s?)", entry, meant);
    finding_judge(found, SEVERITY_WARNING, "Correct the variable's name, or unset it.");
}

static void name_sources(finding *found, const char *path, bool is_saved)
{
    static const char prefix[] = "TENSORFERRY_";
    finding_say(found, "; from %s", is_saved ? path : "the defaults");
    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, prefix, strlen(prefix)) == 0)
            name_variable(found, *entry, *entry + strlen(prefix));
}

void check_settings(findings *all)
{
    finding *found = findings_add(all, "settings", "settings");
    char path[PATH_MAX];
    bool is_saved = ferry_settings_path(path, sizeof path) == 0 && access(path, F_OK) == 0;
    finding_text(found, "file", is_saved ? path : "");

    ferry_engine_options options = {.struct_size = sizeof options};
    bool started = ferry_engine_get_options(NULL, &options) == 0;
    if (started) {
        finding_text(found, "backend", options.backend);
        finding_number(found, "block_size", options.block_size);
        finding_number(found, "queue_depth", options.queue_depth);
        finding_number(found, "threads", options.threads);
        finding_number(found, "staging_bytes", options.staging_bytes);
        finding_bool(found, "single_submit", options.single_submit == FERRY_ON);
        finding_bool(found, "overlap_events", options.overlap_events == FERRY_ON);
        finding_say(found, "backend %s, block-size %s, queue-depth %u, threads %u", options.backend,
                    text_of_size(options.block_size).text, options.queue_depth, options.threads);
        if (options.direct == FERRY_OFF) {
            finding_say(found, ", direct off");
            finding_judge(found, SEVERITY_WARNING,
                          "Transfers go through the page cache, which costs memory and CPU. Set "
                          "direct to auto.");
        }
        name_sources(found, path, is_saved);
        return;
    }
    const ferry_error *error = ferry_last_error();
    finding_say(found, "%s", error->message);
    finding_judge(found, SEVERITY_FAILED,
                  error->path[0] ? "Correct or remove the file, or set TENSORFERRY_SETTINGS=none."
                                 : "Correct or unset the TENSORFERRY_ variable or the saved "
                                   "setting that asks for this.");
    if (!error->path[0] && !strstr(error->reason, "TENSORFERRY_"))
        name_sources(found, path, is_saved);
}
