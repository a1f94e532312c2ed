#include "borrow_dlpack.h"

#include "dlpack_abi.h"
#include "errors.h"

static void delete_legacy(PyObject *owner)
{
    dlpack_legacy *managed = PyCapsule_GetPointer(owner, NULL);
    if (managed->deleter)
        managed->deleter(managed);
}

static void delete_versioned(PyObject *owner)
{
    dlpack_versioned *managed = PyCapsule_GetPointer(owner, NULL);
    if (managed->deleter)
        managed->deleter(managed);
}

static PyObject *export_capsule(PyObject *object)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    PyObject *no_args = method ? PyTuple_New(0) : NULL;
    PyObject *keywords =
        no_args ? Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, 1) : NULL;
    PyObject *capsule = keywords ? PyObject_Call(method, no_args, keywords) : NULL;
    if (keywords && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear(); /* A producer from before DLPack 1. */
        capsule = PyObject_CallNoArgs(method);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(no_args);
    Py_XDECREF(method);
    return capsule;
}

/* Move the duty to call the deleter from the producer's capsule to the loan. */
static const dlpack_tensor *consume_capsule(PyObject *capsule, struct loan *loan, uint64_t *flags)
{
    if (PyCapsule_IsValid(capsule, DLPACK_LEGACY_NAME)) {
        dlpack_legacy *legacy = PyCapsule_GetPointer(capsule, DLPACK_LEGACY_NAME);
        loan->owner = PyCapsule_New(legacy, NULL, delete_legacy);
        if (!loan->owner)
            return NULL;
        PyCapsule_SetName(capsule, "used_" DLPACK_LEGACY_NAME);
        return &legacy->tensor;
    }
    if (!PyCapsule_IsValid(capsule, DLPACK_VERSIONED_NAME)) {
        raise_wrong_type("__dlpack__ must return an unused DLPack capsule", capsule);
        return NULL;
    }
    dlpack_versioned *versioned = PyCapsule_GetPointer(capsule, DLPACK_VERSIONED_NAME);
    loan->owner = PyCapsule_New(versioned, NULL, delete_versioned);
    if (!loan->owner)
        return NULL;
    PyCapsule_SetName(capsule, "used_" DLPACK_VERSIONED_NAME);
    if (versioned->major_version != DLPACK_MAJOR_VERSION) {
        PyErr_Format(PyExc_TypeError, "DLPack version %u is not supported",
                     (unsigned)versioned->major_version);
        return NULL;
    }
    *flags = versioned->flags;
    return &versioned->tensor;
}

static int describe_tensor(const dlpack_tensor *tensor, uint64_t flags, ferry_segment *segment)
{
    int device = tensor->device_type;
    const bool is_cuda = device == DLPACK_CUDA || device == DLPACK_CUDA_MANAGED;
    if (!is_cuda && device != DLPACK_CPU && device != DLPACK_CUDA_HOST &&
        device != DLPACK_ROCM_HOST) {
        PyErr_Format(PyExc_TypeError, "expected host or CUDA memory, not DLPack device type %d",
                     device);
        return -1;
    }
    size_t item_bits = (size_t)tensor->type_bits * tensor->type_lanes;
    if (tensor->type_code == DLPACK_OPAQUE_HANDLE ||
        (item_bits % 8 && !(flags & DLPACK_SUBBYTE_PADDED))) {
        PyErr_SetString(PyExc_TypeError, "a DLPack tensor's items must be whole bytes of data");
        return -1;
    }

    strided_items items;
    if (strided_items_init(&items, (item_bits + 7) / 8, tensor->dimensions) < 0)
        return -1;
    /* Unsigned, so that an absurd shape wraps here and is refused by its size below. */
    uint64_t row_major_stride = 1;
    for (size_t i = items.dimensions; i-- > 0;) {
        uint64_t stride = tensor->strides ? (uint64_t)tensor->strides[i] : row_major_stride;
        items.shape[i] = tensor->shape[i];
        items.strides[i] = (int64_t)(stride * items.item_size);
        row_major_stride *= (uint64_t)tensor->shape[i];
    }
    segment->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    if (segment_set_items(segment, &items) < 0)
        return -1;
    /* Given no stream, a producer makes the legacy default stream wait for its own work. */
    return is_cuda ? segment_set_cuda(segment, NULL) : 0;
}

int borrow_dlpack(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment)
{
    PyObject *capsule = export_capsule(object);
    if (!capsule)
        return -1;
    uint64_t flags = 0;
    const dlpack_tensor *tensor = consume_capsule(capsule, loan, &flags);
    Py_DECREF(capsule);
    if (!tensor)
        return -1;
    if (writable && (flags & DLPACK_READ_ONLY))
        return refuse_read_only(object);
    if (writable && (flags & DLPACK_IS_COPIED)) {
        PyErr_SetString(PyExc_TypeError, "cannot read into an object that exports only a copy");
        return -1;
    }
    return describe_tensor(tensor, flags, segment);
}
