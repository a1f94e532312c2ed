/* doctor: what the directory can promise a save. */
#include "doctor/checks.h"

bool probe_directory(const char *directory, ferry_directory_info *info)
{
    *info = (ferry_directory_info){.struct_size = sizeof *info};
    const sigset_t before = block_signals();
    const int rc = ferry_directory_get_info(directory, FERRY_DIRECTORY_TRY, info);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return rc == 0;
}

void check_saves(findings *all, const ferry_directory_info *info)
{
    finding *found = findings_add(all, "saves", "saves");
    finding_bool(found, "atomic", info->replaces);
    finding_bool(found, "atomic_when_new", info->renames);
    finding_bool(found, "any_order", info->writes_anywhere);
    finding_bool(found, "durable_names", info->syncs_names);
    finding_bool(found, "local", info->is_local);

    if (info->replaces) {
        finding_say(found, "atomic");
    } else {
        finding_say(found, info->renames ? "atomic only under a new name: it cannot rename over a "
                                           "file, so an old one is written in place"
                                         : "not atomic: it cannot rename, so files are written in "
                                           "place");
        finding_judge(found, SEVERITY_WARNING,
                      "A save that is cut short damages its file. Give each checkpoint a new "
                      "name, and remove the old one afterwards.");
    }
    if (!info->writes_anywhere) {
        finding_say(found, "; written in order, through the page cache");
        finding_judge(found, SEVERITY_WARNING,
                      "Saves and loads work. Keep swap files, and files that are updated, on a "
                      "local drive.");
    }
    if (info->renames && !info->renames_open)
        finding_judge(found, SEVERITY_NOTE,
                      "An open file keeps its name here. Keep swap files on a local drive.");
    finding_say(found, info->syncs_names ? "; names are synced" : "; names cannot be synced");
    if (!info->syncs_names)
        finding_judge(found, SEVERITY_NOTE,
                      "Whether a new file outlasts a power cut is up to the file system.");
    if (!info->is_local)
        finding_say(found, "; locks are not trusted to reach other hosts");
}
