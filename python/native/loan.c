#include "loan.h"

#include <string.h>

#include "errors.h"

typedef struct owned_layout {
    ferry_layout layout;
    int64_t shape_then_strides[];
} owned_layout;

int strided_items_init(strided_items *items, size_t item_size, Py_ssize_t dimensions)
{
    if (dimensions < 0 || dimensions > FERRY_MAX_DIMENSIONS) {
        PyErr_Format(PyExc_ValueError, "a strided tensor may have up to %d dimensions, not %zd",
                     FERRY_MAX_DIMENSIONS, dimensions);
        return -1;
    }
    items->item_size = item_size;
    items->dimensions = (size_t)dimensions;
    items->sign_bytes = 0;
    return 0;
}

int segment_set_items(ferry_segment *segment, const strided_items *items)
{
    size_t dimensions = items->dimensions;
    int64_t size = (int64_t)items->item_size;
    bool plain = items->sign_bytes == 0;
    for (size_t i = dimensions; i-- > 0;) {
        plain = plain && (items->shape[i] == 1 || items->strides[i] == size);
        if (items->shape[i] < 0 || __builtin_mul_overflow(size, items->shape[i], &size)) {
            PyErr_SetString(PyExc_ValueError, "the tensor's size in bytes is out of range");
            return -1;
        }
    }
    segment->size = (size_t)size;
    if (plain || size == 0)
        return 0;

    owned_layout *owned = PyMem_Malloc(sizeof *owned + 2 * dimensions * sizeof(int64_t));
    if (!owned) {
        PyErr_NoMemory();
        return -1;
    }
    int64_t *shape = owned->shape_then_strides;
    int64_t *strides = shape + dimensions;
    memcpy(shape, items->shape, dimensions * sizeof *shape);
    memcpy(strides, items->strides, dimensions * sizeof *strides);
    owned->layout = (ferry_layout){.struct_size = sizeof(ferry_layout),
                                   .item_size = items->item_size,
                                   .dimensions = dimensions,
                                   .shape = shape,
                                   .strides = strides,
                                   .sign_bytes = items->sign_bytes};
    segment->layout = &owned->layout;
    return 0;
}

int segment_set_cuda(ferry_segment *segment, void *stream)
{
    ferry_layout *layout = (ferry_layout *)segment->layout;
    if (!layout && !(layout = PyMem_Calloc(1, sizeof *layout))) {
        PyErr_NoMemory();
        return -1;
    }
    layout->struct_size = sizeof *layout;
    layout->device_type = FERRY_DEVICE_CUDA;
    layout->stream = stream;
    segment->layout = layout;
    return 0;
}

void segment_free_layout(ferry_segment *segment)
{
    PyMem_Free((void *)segment->layout);
    segment->layout = NULL;
}

int refuse_read_only(PyObject *object)
{
    PyObject *name = PyType_GetName(Py_TYPE(object));
    if (name)
        PyErr_Format(PyExc_TypeError, "cannot read into a read-only %U object", name);
    Py_XDECREF(name);
    return -1;
}

void loan_end(struct loan *loan)
{
    PyBuffer_Release(&loan->view);
    Py_CLEAR(loan->owner);
}

void loans_end(struct loan *loans, size_t count)
{
    saved_error pending = save_error();
    for (size_t i = 0; i < count; i++)
        loan_end(&loans[i]);
    restore_error(pending);
}
