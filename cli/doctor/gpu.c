/* doctor: CUDA and GPUDirect Storage. Host transfers need neither, so neither can fail it. */
#include <stdlib.h>
#include <string.h>

#include "doctor/checks.h"

static bool check_cuda(findings *all, const scratch_file *file)
{
    finding *found = findings_add(all, "cuda", "CUDA");
    int count = 0;
    int rc = ferry_gpu_count(&count);
    bool works = rc == 0 && count > 0;
    if (!works) {
        finding_say(found, "%s", rc < 0 ? ferry_last_error()->reason : "the driver sees no GPU");
        finding_judge(found, SEVERITY_NOTE,
                      "Only GPU tensors need it. Install NVIDIA's driver, check "
                      "CUDA_VISIBLE_DEVICES, and start a container with --gpus all.");
    } else {
        finding_say(found, "%d %s%s", count, count == 1 ? "GPU" : "GPUs", file ? "; " : "");
        works = !file || round_trip_from_gpu(found, file, FERRY_OFF);
        if (!works)
            finding_judge(found, SEVERITY_WARNING,
                          "GPU tensors can't be moved. See whether nvidia-smi shows an error or "
                          "a GPU with no free memory.");
        else if (file)
            finding_say(found, "a round trip from GPU 0 is exact");
    }
    finding_bool(found, "available", works);
    finding_number(found, "gpus", rc == 0 ? (uint64_t)count : 0);
    return works;
}

static const char *remedy_for_gds(const char *reason)
{
    if (strstr(reason, "cuFile is missing") || strstr(reason, "too old"))
        return "GPU tensors are staged through host memory. For GPUDirect, install NVIDIA's "
               "nvidia-gds package, and put libcufile.so.0 on the library path.";
    if (strstr(reason, "force"))
        return "GPU tensors are staged through host memory. Unset CUFILE_FORCE_COMPAT_MODE, and "
               "force_compat_mode in cufile.json.";
    if (strstr(reason, "/proc/modules"))
        return "GPU tensors are staged through host memory. GPUDirect needs a kernel with "
               "modules, outside any sandbox such as gVisor.";
    if (strstr(reason, "nvidia-fs"))
        return "GPU tensors are staged through host memory. For GPUDirect: modprobe nvidia-fs";
    return "GPU tensors are staged through host memory. GPUDirect needs direct I/O on a file "
           "system and drive that it supports: see gdscheck -p, or name a log in "
           "CUFILE_LOGFILE_PATH.";
}

void check_gpu(findings *all, const scratch_file *file)
{
    /* cuFile would leave its log in the current directory. */
    setenv("CUFILE_LOGFILE_PATH", "/dev/null", 0);
    bool has_cuda = check_cuda(all, file);
    finding *found = findings_add(all, "gpudirect", "GPUDirect");
    bool works = has_cuda && round_trip_from_gpu(found, file, FERRY_ON);
    finding_bool(found, "available", works);
    if (works) {
        finding_say(found, file ? "active; a round trip from GPU 0 is exact" : "cuFile is active");
    } else if (has_cuda) {
        finding_judge(found, SEVERITY_NOTE, remedy_for_gds(found->summary));
    } else {
        finding_say(found, "not without CUDA");
        finding_judge(found, SEVERITY_NOTE, "Get CUDA working first.");
    }
}
