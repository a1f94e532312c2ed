/* Device memory is addresses that fault, with the contents kept elsewhere. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "machine.h"

static region *regions;
static uint64_t last_id;

bool fake_region_holds(const region *memory, const void *address, size_t size)
{
    const size_t offset = (uintptr_t)address - (uintptr_t)memory->start;
    return offset < memory->size && size <= memory->size - offset;
}

region *fake_region_at(const void *address)
{
    region *each = regions;
    while (each && !fake_region_holds(each, address, 1))
        each = each->next;
    return each;
}

static region *add_region(region fields)
{
    region *added = must_allocate(sizeof *added);
    *added = fields;
    added->id = ++last_id;
    added->next = regions;
    return regions = added;
}

static void remove_region(region *removed)
{
    region **link = &regions;
    while (*link != removed)
        link = &(*link)->next;
    *link = removed->next;
    free(removed);
}

static char *map(size_t size, int protection)
{
    void *start = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static void *allocate(int device, size_t size, bool is_managed)
{
    char *contents = map(size, PROT_READ | PROT_WRITE);
    machine.devices_used |= 1 << device;
    return add_region((region){.start = is_managed ? contents : map(size, PROT_NONE),
                               .contents = contents,
                               .size = size,
                               .device = device,
                               .is_managed = is_managed})
        ->start;
}

static CUresult release(const char *call, void *start, bool is_host)
{
    region *memory = fake_region_at(start);
    if (!memory || memory->start != start || memory->is_host != is_host)
        return fake_misuse(is_host ? NV_CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
                                   : NV_CUDA_ERROR_INVALID_VALUE,
                           call, "released twice, or not by its start");
    if (memory->users)
        return fake_misuse(NV_CUDA_ERROR_INVALID_VALUE, call, "a transfer still uses the memory");
    if (is_host)
        machine.pinned_bytes -= (int64_t)memory->size;
    else
        munmap(memory->contents, memory->size);
    if (memory->start != memory->contents)
        munmap(memory->start, memory->size);
    remove_region(memory);
    return CUDA_SUCCESS;
}

void *fake_gpu_alloc(int device, size_t size, bool is_managed)
{
    LOCKED;
    return allocate(device, size, is_managed);
}

void fake_gpu_free(void *data)
{
    LOCKED;
    release(__func__, data, false);
}

void fake_gpu_reallocate(void *data)
{
    LOCKED;
    region *memory = fake_region_at(data);
    memory->id = ++last_id;
    memset(memory->contents, 0, memory->size);
}

void *fake_gpu_peek(const void *data)
{
    LOCKED;
    const region *memory = fake_region_at(data);
    return memory ? memory->contents + ((const char *)data - memory->start) : NULL;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    LOCKED;
    TRY(check_context(__func__));
    if (size == 0)
        return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "no bytes");
    TRY(injected_error(__func__, fake_current_device()));
    if (size > (uint64_t)machine.memory)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (uintptr_t)allocate(fake_current_device(), size, false);
    machine.allocations++;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    LOCKED;
    TRY(check_context(__func__));
    TRY(release(__func__, (void *)address, false));
    machine.allocations--;
    return injected_error(__func__, fake_current_device());
}

CUresult cuMemHostRegister_v2(void *start, size_t size, unsigned flags)
{
    LOCKED;
    TRY(check_context(__func__));
    if (!start || !size)
        return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "no bytes");
    const region wanted = {.start = start,
                           .contents = start,
                           .size = size,
                           .device = fake_current_device(),
                           .is_host = true,
                           .is_portable = flags & CU_MEMHOSTREGISTER_PORTABLE};
    for (const region *each = regions; each; each = each->next)
        if (fake_region_holds(each, start, 1) || fake_region_holds(&wanted, each->start, 1))
            return MISUSE(NV_CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "overlaps another range");
    TRY(injected_error(__func__, wanted.device));
    add_region(wanted);
    machine.pinned_bytes += (int64_t)size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start)
{
    LOCKED;
    TRY(check_context(__func__));
    TRY(release(__func__, start, true));
    return injected_error(__func__, fake_current_device());
}

/* Each answer has the width that cuda.h gives it. A stranger's address gets zeros. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers,
                                CUdeviceptr address)
{
    LOCKED;
    TRY(check_driver(__func__));
    TRY(injected_error(__func__, NO_DEVICE));
    const region *found = fake_region_at((void *)address);
    const region memory = found ? *found : (region){.device = -2};
    const unsigned type = memory.is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)answers[i] = found ? type : 0;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID)
            *(unsigned long long *)answers[i] = memory.id;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(unsigned *)answers[i] = memory.is_managed;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)answers[i] = memory.device;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)answers[i] = (uintptr_t)memory.start;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)answers[i] = memory.size;
        else
            return MISUSE(NV_CUDA_ERROR_INVALID_VALUE, "an attribute that is not simulated");
    }
    return CUDA_SUCCESS;
}
