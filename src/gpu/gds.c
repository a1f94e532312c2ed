#include "gpu/gds.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "gpu/cuda.h"
#include "gpu/library.h"
#include "os/descriptor.h"
#include "os/drive.h"

#define LIBRARY "libcufile.so.0"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration */
#define POINTER(result, name, parameters) result(*name) parameters;
static struct {
    FERRY_CUFILE_CALLS(POINTER)
    FERRY_CUFILE_OPTIONAL_CALLS(POINTER)
} cufile;

static _Atomic bool was_asked_for;
static bool is_active;
static ferry_error *why_inactive;
static unsigned supported_storage;
static bool may_fall_back;
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;

static bool compatibility_is_forced(void)
{
    const char *variable = getenv("CUFILE_FORCE_COMPAT_MODE");
    bool is_forced = false;
    if (cufile.cuFileGetParameterBool &&
        cufile.cuFileGetParameterBool(CUFILE_PARAM_FORCE_COMPAT_MODE, &is_forced).err)
        is_forced = false;
    return is_forced || (variable && strcasecmp(variable, "true") == 0);
}

/* NVIDIA's cuFile looks for kernel modules in a loop that never ends if it can't list them. */
static bool would_spin(void)
{
    void *only_in_nvidias = NULL;
    const ferry_symbol mark = {"cuFileDriverSetPollMode", &only_in_nvidias, true};
    return access("/proc/modules", R_OK) < 0 &&
           (ferry_library_load("cuFile", LIBRARY, &mark, 1) < 0 || only_in_nvidias);
}

static int open_driver(void)
{
#define SYMBOL(result, name, parameters) {#name, &cufile.name, false},
#define OPTIONAL_SYMBOL(result, name, parameters) {#name, &cufile.name, true},
    static const ferry_symbol symbols[] = {FERRY_CUFILE_CALLS(SYMBOL)
                                               FERRY_CUFILE_OPTIONAL_CALLS(OPTIONAL_SYMBOL)};
    int rc = ferry_library_load("cuFile", LIBRARY, symbols, sizeof symbols / sizeof *symbols);
    if (rc < 0)
        return rc;
    if (would_spin())
        return ferry_system_error(-ENODEV, NULL, "cuFile cannot start without /proc/modules");
    /* Never closed: others in the process share it, and it may be gone by the time we exit. */
    CUfileError_t result = cufile.cuFileDriverOpen();
    if (result.err != CU_FILE_SUCCESS && result.err != CU_FILE_DRIVER_ALREADY_OPEN)
        return ferry_system_error(-ENODEV, NULL, "cuFileDriverOpen failed with cuFile error %d",
                                  (int)result.err);
    /* The struct has grown before, and a later cuFile would write all of its own. */
    union {
        CUfileDrvProps_t known;
        char room[1024];
    } properties = {.room = {0}};
    result = cufile.cuFileDriverGetProperties(&properties.known);
    if (result.err != CU_FILE_SUCCESS)
        return ferry_system_error(-ENODEV, NULL,
                                  "cuFileDriverGetProperties failed with cuFile error %d",
                                  (int)result.err);

    supported_storage = properties.known.nvfs.dstatusflags;
    may_fall_back = properties.known.nvfs.dcontrolflags >> CU_FILE_ALLOW_COMPAT_MODE & 1;
    const char *cause = NULL;
    if (compatibility_is_forced())
        cause = "its settings force that";
    else if (!supported_storage && properties.known.nvfs.major_version)
        cause = "no storage driver here supports GPUDirect";
    else if (!supported_storage)
        cause = "the nvidia-fs driver is not loaded, and P2PDMA is not in use";
    return cause ? ferry_system_error(-ENODEV, NULL, "cuFile is in compatibility mode: %s", cause)
                 : 0;
}

static void load(void)
{
    is_active = open_driver() == 0;
    why_inactive = is_active ? NULL : ferry_error_save();
    was_asked_for = true;
}

bool ferry_gds_was_asked_for(void)
{
    return was_asked_for;
}

int ferry_gds_load(void)
{
    /* Without a working GPU, opening cuFile can spin forever. */
    int rc = ferry_cuda_load();
    if (rc < 0)
        return rc;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return is_active ? 0 : ferry_error_restore(why_inactive, -ENODEV);
}

/* Where cuFile may fall back, it accepts any file and copies through the host in silence. */
static bool storage_is_supported(int fd)
{
    static const unsigned drivers[] = {[FERRY_STORAGE_OTHER] = 0,
                                       [FERRY_STORAGE_NVME] = 1U << CU_FILE_NVME_SUPPORTED |
                                                              1U << CU_FILE_NVMEOF_SUPPORTED |
                                                              1U << CU_FILE_NVME_P2P_SUPPORTED,
                                       [FERRY_STORAGE_NFS_OVER_RDMA] = 1U << CU_FILE_NFS_SUPPORTED,
                                       [FERRY_STORAGE_LUSTRE] = 1U << CU_FILE_LUSTRE_SUPPORTED,
                                       [FERRY_STORAGE_WEKA] = 1U << CU_FILE_WEKAFS_SUPPORTED,
                                       [FERRY_STORAGE_GPFS] = 1U << CU_FILE_GPFS_SUPPORTED,
                                       [FERRY_STORAGE_BEEGFS] = 1U << CU_FILE_BEEGFS_SUPPORTED};
    return !may_fall_back || (supported_storage & drivers[ferry_storage_under(fd)]);
}

static int register_descriptor(ferry_gds_file *file, const char *path, int gpu)
{
    int rc = ferry_cuda_enter(gpu);
    if (rc < 0)
        return rc;
    CUfileDescr_t description = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.handle = NULL};
    description.handle.fd = file->fd;
    const CUfileError_t result = cufile.cuFileHandleRegister(&file->handle, &description);
    ferry_cuda_leave();
    if (result.err != CU_FILE_SUCCESS)
        return ferry_system_error(-ENODEV, path, "cuFileHandleRegister failed with cuFile error %d",
                                  (int)result.err);
    file->is_registered = true;
    return 0;
}

static int register_file(ferry_gds_file *file, int fd, const char *path, int gpu)
{
    if (!storage_is_supported(fd))
        return ferry_system_error(-ENODEV, path,
                                  "cuFile would use compatibility mode on this storage");
    /* cuFile refuses a descriptor that was opened with O_TMPFILE or O_NOFOLLOW. */
    const int flags = fcntl(fd, F_GETFL);
    file->fd = flags < 0
                   ? -1
                   : open(ferry_name_of_fd(fd).text, (flags & O_ACCMODE) | O_DIRECT | O_CLOEXEC);
    if (file->fd < 0)
        return ferry_errno_error(-errno, path, "cannot open the file again for cuFile");
    const int rc = register_descriptor(file, path, gpu);
    if (rc < 0)
        close(file->fd);
    return rc;
}

int ferry_gds_open(ferry_gds_file *file, int fd, const char *path, int gpu)
{
    int rc = ferry_gds_load();
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&registering);
    if (file->refusal) {
        rc = ferry_error_restore(file->refusal, -ENODEV);
    } else if (!file->is_registered) {
        rc = register_file(file, fd, path, gpu);
        file->refusal = rc < 0 ? ferry_error_save() : NULL;
    }
    pthread_mutex_unlock(&registering);
    return rc;
}

void ferry_gds_close(ferry_gds_file *file)
{
    if (file->is_registered && ferry_cuda_is_usable())
        cufile.cuFileHandleDeregister(file->handle);
    if (file->is_registered)
        close(file->fd);
    free(file->refusal);
    *file = (ferry_gds_file){0};
}

int ferry_gds_run(const ferry_gds_file *file, int gpu, const char *base, ferry_io *io)
{
    int rc = ferry_cuda_enter(gpu);
    if (rc < 0)
        return rc;
    const off_t offset = (off_t)io->offset, skip = io->buffer - base;
    errno = EIO;
    const ssize_t moved =
        io->is_write ? cufile.cuFileWrite(file->handle, base, io->length, offset, skip)
                     : cufile.cuFileRead(file->handle, (char *)base, io->length, offset, skip);
    io->result = moved == -1 ? -(errno ? errno : EIO) : (int32_t)moved;
    ferry_cuda_leave();
    if (moved >= -1)
        return 0;
    return ferry_system_error(-EIO, NULL, "%s failed with cuFile error %zd",
                              io->is_write ? "cuFileWrite" : "cuFileRead", -moved);
}

bool ferry_gds_pin(int gpu, const void *base, size_t size)
{
    if (ferry_gds_load() < 0 || ferry_cuda_enter(gpu) < 0)
        return false;
    const CUfileError_t result = cufile.cuFileBufRegister(base, size, 0);
    ferry_cuda_leave();
    return result.err == CU_FILE_SUCCESS;
}

int ferry_gds_unpin(int gpu, const void *base)
{
    int rc = ferry_cuda_enter(gpu);
    if (rc < 0)
        return rc;
    const CUfileError_t result = cufile.cuFileBufDeregister(base);
    ferry_cuda_leave();
    if (result.err == CU_FILE_SUCCESS)
        return 0;
    return ferry_system_error(-EIO, NULL, "cuFileBufDeregister failed with cuFile error %d",
                              (int)result.err);
}
