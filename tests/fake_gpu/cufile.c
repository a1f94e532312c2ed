/* libcufile.so.0. Like the real one, its transfers block, and know nothing of streams. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "machine.h"

enum { BLOCK = 4096 };

/* A file or a range of device memory. */
typedef struct registration {
    struct registration *next;
    int fd;
    ino_t inode;
    region range; /* Its id is that of the allocation that was pinned. */
} registration;

static registration *files, *buffers;

static CUfileError_t status(int code)
{
    return (CUfileError_t){(CUfileOpError)code, CUDA_SUCCESS};
}

/* Any call opens the driver, which can hang where CUDA does not work, and takes every GPU. */
static int check_usable(const char *call)
{
    if (!machine.is_initialized || machine.is_forked)
        return fake_misuse(NV_CU_FILE_DRIVER_NOT_INITIALIZED, call, "without a working cuInit");
    machine.contexts_made |= (1 << machine.devices) - 1;
    return machine.gds == FAKE_GDS_ABSENT ? NV_CU_FILE_DRIVER_NOT_INITIALIZED : 0;
}

static int begin(const char *call)
{
    const int code = check_usable(call);
    return fake_should_fail(call) && !code ? NV_CU_FILE_INTERNAL_ERROR : code;
}

static void add(registration **list, registration fields)
{
    fields.next = *list;
    registration *added = malloc(sizeof *added);
    if (!added)
        abort();
    *added = fields;
    *list = added;
}

static int drop(const char *call, registration **link, int64_t *count, int code_if_absent)
{
    registration *dropped = *link;
    if (!dropped)
        return fake_misuse(code_if_absent, call, "released twice, or never registered");
    if (dropped->range.users)
        return fake_misuse(NV_CU_FILE_INVALID_VALUE, call, "a transfer still uses it");
    *link = dropped->next;
    free(dropped);
    --*count;
    return 0;
}

static registration **link_to_file(CUfileHandle_t handle)
{
    registration **link = &files;
    while (*link && *link != handle)
        link = &(*link)->next;
    return link;
}

static registration **link_to_buffer(const void *base)
{
    registration **link = &buffers;
    while (*link && (*link)->range.start != base)
        link = &(*link)->next;
    return link;
}

static bool is_still_open(const registration *file)
{
    struct stat now;
    return fstat(file->fd, &now) == 0 && now.st_ino == file->inode;
}

static int check_memory(const char *call, const void *address, size_t size)
{
    const region *memory = fake_region_at(address);
    if (!memory)
        return fake_misuse(NV_CU_FILE_CUDA_POINTER_INVALID, call, "not device memory");
    if (memory->is_host || memory->is_managed)
        return fake_misuse(NV_CU_FILE_CUDA_MEMORY_TYPE_INVALID, call, "host or managed memory");
    if (!fake_region_holds(memory, address, size))
        return fake_misuse(NV_CU_FILE_CUDA_POINTER_RANGE_ERROR, call, "past the allocation's end");
    if (memory->device != fake_current_device())
        return fake_misuse(NV_CU_FILE_CUDA_CONTEXT_MISMATCH, call, "not in the memory's context");
    return 0;
}

CUfileError_t cuFileDriverOpen(void)
{
    LOCKED;
    return status(begin(__func__));
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *properties)
{
    LOCKED;
    const int code = begin(__func__);
    if (code)
        return status(code);
    *properties = (CUfileDrvProps_t){.nvfs.max_direct_io_size = 16384};
    if (machine.gds != FAKE_GDS_COMPAT && machine.gds != FAKE_GDS_P2PDMA) {
        properties->nvfs.major_version = 2;
        properties->nvfs.minor_version = 17;
    }
    if (machine.gds != FAKE_GDS_COMPAT) {
        properties->nvfs.dstatusflags = machine.gds == FAKE_GDS_COMPAT_ALLOWED
                                            ? 1U << CU_FILE_NFS_SUPPORTED
                                            : 1U << CU_FILE_NVME_SUPPORTED;
    }
    if (machine.gds == FAKE_GDS_COMPAT || machine.gds == FAKE_GDS_COMPAT_ALLOWED)
        properties->nvfs.dcontrolflags = 1U << CU_FILE_ALLOW_COMPAT_MODE;
    return status(0);
}

CUfileError_t cuFileGetParameterBool(CUFileBoolConfigParameter_t parameter, bool *value)
{
    LOCKED;
    if (parameter != CUFILE_PARAM_FORCE_COMPAT_MODE)
        return status(MISUSE(NV_CU_FILE_INVALID_VALUE, "a parameter that is not simulated"));
    const int code = begin(__func__);
    if (!code)
        *value = machine.gds == FAKE_GDS_FORCED_COMPAT;
    return status(code);
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *description)
{
    LOCKED;
    const int fd = description->handle.fd;
    struct stat file;
    if (description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD || description->fs_ops)
        return status(MISUSE(NV_CU_FILE_INVALID_VALUE, "the description was not zeroed"));
    if (fstat(fd, &file) < 0 || !S_ISREG(file.st_mode))
        return status(MISUSE(NV_CU_FILE_INVALID_FILE_TYPE, "not an open, regular file"));
    for (const registration *each = files; each; each = each->next)
        if (each->fd == fd)
            return status(MISUSE(NV_CU_FILE_HANDLE_ALREADY_REGISTERED, "registered twice"));
    int code = begin(__func__);
    if (!code && machine.gds == FAKE_GDS_NO_FILE_SYSTEM)
        code = NV_CU_FILE_IO_NOT_SUPPORTED;
    const int flags = fcntl(fd, F_GETFL);
    if (!code && (!(flags & O_DIRECT) || (flags & (O_TMPFILE | O_NOFOLLOW))))
        code = NV_CU_FILE_INVALID_FILE_OPEN_FLAG;
    if (code)
        return status(code);
    add(&files, (registration){.fd = fd, .inode = file.st_ino});
    machine.registered_files++;
    *handle = files;
    return status(0);
}

void cuFileHandleDeregister(CUfileHandle_t handle)
{
    LOCKED;
    begin(__func__);
    registration **link = link_to_file(handle);
    if (*link && !is_still_open(*link))
        MISUSE(0, "its descriptor was closed first");
    drop(__func__, link, &machine.registered_files, 0);
}

CUfileError_t cuFileBufRegister(const void *base, size_t size, int flags)
{
    LOCKED;
    if (flags || !size)
        return status(MISUSE(NV_CU_FILE_INVALID_VALUE, "flags, or no bytes"));
    region range = {.start = (char *)base, .size = size};
    for (const registration *each = buffers; each; each = each->next)
        if (fake_region_holds(&each->range, base, 1) ||
            fake_region_holds(&range, each->range.start, 1))
            return status(MISUSE(NV_CU_FILE_MEMORY_ALREADY_REGISTERED, "overlaps another range"));
    int code = check_memory(__func__, base, size);
    code = code ? code : begin(__func__);
    if (!code && size > (uint64_t)machine.pin_room)
        code = NV_CU_FILE_GPU_MEMORY_PINNING_FAILED;
    if (code)
        return status(code);
    range.id = fake_region_at(base)->id;
    add(&buffers, (registration){.range = range});
    machine.registered_buffers++;
    return status(0);
}

CUfileError_t cuFileBufDeregister(const void *base)
{
    LOCKED;
    const int code = drop(__func__, link_to_buffer(base), &machine.registered_buffers,
                          NV_CU_FILE_MEMORY_NOT_REGISTERED);
    return status(code ? code : begin(__func__));
}

static int check_base(const char *call, const char *base, off_t offset, size_t size)
{
    const registration *buffer = *link_to_buffer(base);
    if (buffer && !fake_region_holds(&buffer->range, base + offset, size))
        return fake_misuse(NV_CU_FILE_INVALID_MAPPING_RANGE, call, "outside its registration");
    for (const registration *each = buffers; each && !buffer; each = each->next)
        if (fake_region_holds(&each->range, base + offset, 1))
            return fake_misuse(NV_CU_FILE_INVALID_VALUE, call, "not the registered base");
    return 0;
}

/* Direct where it can be. cuFile takes any alignment, more slowly. */
static ssize_t move(bool writes, int fd, char *contents, size_t size, off_t offset)
{
    int plain = -1;
    if (((uintptr_t)contents | size | (size_t)offset) % BLOCK) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        fd = plain = open(path, (fcntl(fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    }
    const ssize_t moved =
        writes ? pwrite(fd, contents, size, offset) : pread(fd, contents, size, offset);
    const int error = errno;
    if (plain >= 0)
        close(plain);
    errno = error;
    return moved;
}

static void count_users(region *const used[3], int change)
{
    for (int i = 0; i < 3; i++)
        if (used[i])
            used[i]->users += change;
    machine.cufile_running += change;
    if (machine.cufile_running > machine.peak_cufile_running)
        machine.peak_cufile_running = machine.cufile_running;
}

static ssize_t transfer(const char *call, bool writes, CUfileHandle_t handle, const char *base,
                        size_t size, off_t file_offset, off_t offset)
{
    LOCKED;
    registration *file = *link_to_file(handle);
    if (!file || !is_still_open(file))
        return -fake_misuse(NV_CU_FILE_HANDLE_NOT_REGISTERED, call, "not an open, registered file");
    if (file_offset < 0 || offset < 0)
        return -fake_misuse(NV_CU_FILE_INVALID_VALUE, call, "a negative offset");
    int code = check_base(call, base, offset, size);
    code = code ? code : check_memory(call, base + offset, size);
    code = code ? code : begin(call);
    if (code)
        return -code;

    registration *buffer = *link_to_buffer(base);
    region *memory = fake_region_at(base + offset);
    if (buffer && buffer->range.id != memory->id) /* The drive reaches the old pages. */
        return fake_misuse(0, call, "the registered memory has been freed") + (ssize_t)size;

    if ((size | (size_t)file_offset) % (size_t)machine.gds_alignment) {
        errno = EINVAL;
        return -1;
    }
    size = size < (uint64_t)machine.gds_most ? size : (size_t)machine.gds_most;
    char *contents = memory->contents + (base + offset - memory->start);
    const useconds_t delay_us = (useconds_t)machine.gds_delay_us;
    const bool corrupts = machine.corrupts && !writes;
    region *const used[3] = {&file->range, memory, buffer ? &buffer->range : NULL};
    count_users(used, 1);
    while (machine.gds_hangs) {
        pthread_mutex_unlock(&machine.lock);
        usleep(1000);
        pthread_mutex_lock(&machine.lock);
    }
    pthread_mutex_unlock(&machine.lock);
    if (delay_us)
        usleep(delay_us);
    const ssize_t moved = move(writes, file->fd, contents, size, file_offset);
    if (corrupts)
        contents[0] ^= 1;
    pthread_mutex_lock(&machine.lock);
    count_users(used, -1);
    if (moved > 0) {
        machine.cufile_bytes += moved;
        machine.bounced_bytes += buffer ? 0 : moved;
        machine.unaligned_bytes += (size | (size_t)file_offset) % BLOCK ? moved : 0;
    }
    return moved;
}

ssize_t cuFileRead(CUfileHandle_t handle, void *base, size_t size, off_t file_offset, off_t offset)
{
    return transfer(__func__, false, handle, base, size, file_offset, offset);
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void *base, size_t size, off_t file_offset,
                    off_t offset)
{
    return transfer(__func__, true, handle, base, size, file_offset, offset);
}

/* Only so that torch, which links to them, can load beside this library. */
#define NOT_SIMULATED(name)                                                                        \
    __attribute__((visibility("default"))) void name(void);                                        \
    void name(void)                                                                                \
    {                                                                                              \
        abort();                                                                                   \
    }
NOT_SIMULATED(cuFileReadAsync)
NOT_SIMULATED(cuFileWriteAsync)
