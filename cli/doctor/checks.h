/* doctor's checks. Each adds its findings. file is a scratch file in the directory. */
#ifndef CLI_DOCTOR_CHECKS_H
#define CLI_DOCTOR_CHECKS_H

#include <tensorferry.h>

#include "common/scratch.h"
#include "doctor/findings.h"

/* Odd, so that it has a partial block, and more than one block of the default size. */
enum { ROUND_TRIP_BYTES = (4 << 20) + 4097 };

/** Returns whether it could find out. If not, ferry_last_error() says why. */
bool probe_directory(const char *directory, ferry_directory_info *info);
void check_saves(findings *all, const ferry_directory_info *info);

/** Makes the scratch file or, where only saves work, opens the directory in its stead. */
bool check_directory(findings *all, scratch_file *file, bool only_saves);
void check_file_system(findings *all, const scratch_file *file);
void check_drive(findings *all, const scratch_file *file);
void check_direct_io(findings *all, const scratch_file *file);
void check_free_space(findings *all, const scratch_file *file);

void check_backends(findings *all);
void check_huge_pages(findings *all);
void check_locked_memory(findings *all);
void check_settings(findings *all);

/** file is NULL if the directory is of no use. */
void check_gpu(findings *all, const scratch_file *file);
/** With no file, it only saves and loads. */
void check_round_trip(findings *all, const scratch_file *file);
void skip_round_trip(findings *all);

/** Says in found what went wrong, if anything did. With no file, it only starts the engine. */
bool round_trip_from_gpu(finding *found, const scratch_file *file, ferry_switch gds);

#endif
