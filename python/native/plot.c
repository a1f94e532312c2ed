#include "plot.h"

#include <sys/mman.h>
#include <unistd.h>

#include "arguments.h"
#include "types.h"

/* Whole pages of a larger mapping. */
typedef struct plot_object {
    PyObject base;
    char *data; /* NULL until the mapping is made. */
    uint64_t size;
} plot_object;

static PyTypeObject *plot_type;

static uint64_t footprint(const plot_object *plot)
{
    const uint64_t page = (uint64_t)getpagesize();
    return (plot->size + page - 1) / page * page;
}

static plot_object *plot_at(PyObject *plots, Py_ssize_t index)
{
    return (plot_object *)PyList_GetItem(plots, index);
}

/* Replace each size in the list with a plot of that size. */
static int measure(PyObject *plots, size_t *total)
{
    for (Py_ssize_t i = 0; i < PyList_Size(plots); i++) {
        uint64_t size;
        if (parse_byte_count(PyList_GetItem(plots, i), "size", &size) < 0)
            return -1;
        plot_object *plot = (plot_object *)PyType_GenericAlloc(plot_type, 0);
        if (!plot || PyList_SetItem(plots, i, &plot->base) < 0)
            return -1;
        plot->size = size;
        if (__builtin_add_overflow(*total, footprint(plot), total))
            *total = SIZE_MAX;
    }
    return 0;
}

static int map(PyObject *plots, size_t total)
{
    char *next = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next == MAP_FAILED) {
        PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes", total);
        return -1;
    }
    madvise(next, total, MADV_HUGEPAGE); /* Without them it is only slower. */
    for (Py_ssize_t i = 0; i < PyList_Size(plots); i++) {
        plot_object *plot = plot_at(plots, i);
        plot->data = next;
        next += footprint(plot);
    }
    return 0;
}

static PyObject *allocate_plots(PyObject *Py_UNUSED(module), PyObject *sizes)
{
    PyObject *plots = PySequence_List(sizes);
    size_t total = 0;
    if (plots && (measure(plots, &total) < 0 || (total && map(plots, total) < 0)))
        Py_CLEAR(plots);
    return plots;
}

static void plot_dealloc(plot_object *self)
{
    /* A hole splits the mapping, which a process that has too many is refused. */
    if (self->data && self->size && munmap(self->data, footprint(self)) < 0)
        madvise(self->data, footprint(self), MADV_DONTNEED);
    free_instance(&self->base);
}

static int plot_get_view(plot_object *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, &self->base, self->data, (Py_ssize_t)self->size, 0, flags);
}

static PyType_Slot plot_slots[] = {
    {Py_tp_dealloc, plot_dealloc},
    {Py_bf_getbuffer, plot_get_view},
    {0},
};

static PyType_Spec plot_spec = {
    .name = "tensorferry._native.Plot",
    .basicsize = sizeof(plot_object),
    .flags = FINAL_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = plot_slots,
};

static PyMethodDef functions[] = {
    {"allocate_plots", allocate_plots, METH_O,
     "allocate_plots(sizes, /)\n--\n\n"
     "A page-aligned buffer of each size, side by side on huge pages. Each is freed by itself."},
    {0},
};

int plot_add_to_module(PyObject *module)
{
    plot_type = add_type(module, &plot_spec);
    return plot_type ? PyModule_AddFunctions(module, functions) : -1;
}
