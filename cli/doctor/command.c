/* tensorferry doctor: the command line, and the order of the checks. */
#include <stdio.h>

#include "common/commands.h"
#include "common/flags.h"
#include "doctor/checks.h"

static const char description[] =
    "Check whether tensorferry works in DIR, and what holds it back: the file system, the\n"
    "drive, direct I/O, saves, each backend, memory, the settings and the GPU. It ends with a\n"
    "real round trip, and exits with 0 if that worked. DIR is left as it was.\n";

static void examine(findings *all)
{
    scratch_file file;
    ferry_directory_info info;
    /* If it fails, so does a later check, which has the remedy. */
    const bool is_probed = probe_directory(all->directory, &info);
    const bool only_saves = is_probed && !(info.writes_anywhere && info.renames_open);
    bool usable = check_directory(all, &file, only_saves);
    if (usable) {
        check_file_system(all, &file);
        check_drive(all, &file);
        if (!only_saves)
            check_direct_io(all, &file);
        check_free_space(all, &file);
        if (is_probed)
            check_saves(all, &info);
    }
    check_backends(all);
    check_huge_pages(all);
    check_locked_memory(all);
    check_settings(all);

    bool can_transfer = !findings_first_failure(all);
    check_gpu(all, can_transfer && !only_saves ? &file : NULL);
    if (can_transfer && only_saves && !info.renames)
        skip_round_trip(all);
    else if (can_transfer)
        check_round_trip(all, only_saves ? NULL : &file);
    if (usable)
        scratch_close(&file);
}

int doctor_main(int argc, char **argv)
{
    bool as_json = false;
    const flag_group groups[] = {{"Output", json_flags, &as_json}, {0}};
    const command_syntax syntax = {"doctor", "DIR", description, groups};

    command_line line;
    int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    if (line.operand_count != 1)
        return complain(STATUS_USAGE, "doctor needs one directory: tensorferry doctor DIR");

    static findings all; /* Too large for a small stack. */
    all.directory = line.operands[0];
    examine(&all);
    if (as_json)
        findings_print_json(&all);
    else
        findings_print_table(&all);

    const finding *failure = findings_first_failure(&all);
    if (!failure)
        return STATUS_OK;
    fflush(stdout);
    return complain(STATUS_FAILED, "%s: %s", failure->title, failure->summary);
}
