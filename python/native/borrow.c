#include "borrow.h"

#include "borrow_dlpack.h"
#include "errors.h"

/* In a struct format, "O" is a Python object, and text between colons names a field. */
static bool format_holds_objects(const char *format)
{
    bool in_name = false;
    for (; format && *format; format++) {
        if (*format == ':')
            in_name = !in_name;
        else if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

/* Gives 1 or 0, or -1 with no exception set if the object has no NumPy dtype. */
static int dtype_holds_objects(PyObject *object)
{
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *flag = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
    int holds = flag ? PyObject_IsTrue(flag) : -1;
    PyErr_Clear();
    Py_XDECREF(flag);
    Py_XDECREF(dtype);
    return holds;
}

static int get_view_of_plain_data(PyObject *object, Py_buffer *view)
{
    int holds_objects;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) == 0) {
        holds_objects = format_holds_objects(view->format);
    } else {
        /* NumPy has no format for some dtypes, such as datetime64, but shares their bytes. */
        saved_error refusal = save_error();
        holds_objects = dtype_holds_objects(object);
        if (holds_objects < 0) {
            restore_error(refusal);
            return -1;
        }
        discard_error(refusal);
        if (!holds_objects && PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0)
            return -1;
    }
    if (!holds_objects)
        return 0;
    PyErr_SetString(PyExc_TypeError, "an array of objects holds pointers, not data to transfer");
    return -1;
}

static int borrow_buffer(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment)
{
    Py_buffer *view = &loan->view;
    if (get_view_of_plain_data(object, view) < 0)
        return -1;
    if (writable && view->readonly)
        return refuse_read_only(object);

    segment->data = view->buf;
    segment->size = (size_t)view->len;
    if (!view->strides)
        return 0;
    strided_items items;
    if (strided_items_init(&items, (size_t)view->itemsize, view->ndim) < 0)
        return -1;
    for (size_t i = 0; i < items.dimensions; i++) {
        items.shape[i] = view->shape[i];
        items.strides[i] = view->strides[i];
    }
    return segment_set_items(segment, &items);
}

/* These are set once the program has imported torch and passed us something that needs them. */
static PyObject *torch_tensor_type;
static PyObject *locate_torch_tensor;
static PyObject *host_bounce_type;
static PyObject *is_cpu_name, *nbytes_name, *data_ptr_name;

static int use_torch(void)
{
    if (!(is_cpu_name = PyUnicode_InternFromString("is_cpu")) ||
        !(nbytes_name = PyUnicode_InternFromString("nbytes")) ||
        !(data_ptr_name = PyUnicode_InternFromString("data_ptr")))
        return -1;
    PyObject *support = PyImport_ImportModule("tensorferry._torch_memory");
    PyObject *result = support ? PyObject_CallMethod(support, "use_torch", NULL) : NULL;
    locate_torch_tensor = result ? PyObject_GetAttrString(support, "locate") : NULL;
    host_bounce_type = locate_torch_tensor ? PyObject_GetAttrString(support, "HostBounce") : NULL;
    Py_XDECREF(result);
    Py_XDECREF(support);
    return host_bounce_type ? 0 : -1;
}

/* Does nothing for any other object, since torch may be in the middle of its import. */
static int load_torch_support(PyObject *object)
{
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch || !PyModule_Check(torch))
        return 0;
    PyObject *type = PyDict_GetItemString(PyModule_GetDict(torch), "Tensor");
    if (!type || !PyType_Check(type) || !PyObject_TypeCheck(object, (PyTypeObject *)type))
        return 0;
    if (use_torch() < 0)
        return -1;
    torch_tensor_type = Py_NewRef(type);
    return 0;
}

static int set_torch_layout(ferry_segment *segment, PyObject *layout)
{
    Py_ssize_t item_size;
    PyObject *shape, *strides;
    unsigned long long sign_bytes;
    strided_items items;
    if (!PyArg_ParseTuple(layout, "nOOK", &item_size, &shape, &strides, &sign_bytes) ||
        strided_items_init(&items, (size_t)item_size, PyTuple_Size(shape)) < 0)
        return -1;
    items.sign_bytes = sign_bytes;
    for (size_t i = 0; i < items.dimensions; i++) {
        items.shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, (Py_ssize_t)i));
        items.strides[i] = PyLong_AsLongLong(PyTuple_GetItem(strides, (Py_ssize_t)i));
    }
    return PyErr_Occurred() ? -1 : segment_set_items(segment, &items);
}

static int borrow_torch(PyObject *tensor, bool writable, struct loan *loan, ferry_segment *segment)
{
    PyObject *located = PyObject_CallFunctionObjArgs(locate_torch_tensor, tensor,
                                                     writable ? Py_True : Py_False, NULL);
    if (!located)
        return -1;
    loan->owner = Py_NewRef(PyTuple_GetItem(located, 0));
    loan->is_host_bounce = Py_IS_TYPE(loan->owner, (PyTypeObject *)host_bounce_type);
    segment->data = PyLong_AsVoidPtr(PyTuple_GetItem(located, 1));
    segment->size = PyLong_AsSize_t(PyTuple_GetItem(located, 2));
    PyObject *layout = PyTuple_GetItem(located, 3);
    int rc = PyErr_Occurred() ? -1 : 0;
    if (rc == 0 && layout != Py_None)
        rc = set_torch_layout(segment, layout);
    PyObject *stream = PyTuple_GetItem(located, 4);
    if (rc == 0 && stream != Py_None) {
        void *handle = PyLong_AsVoidPtr(stream);
        rc = PyErr_Occurred() ? -1 : segment_set_cuda(segment, handle);
    }
    Py_DECREF(located);
    return rc;
}

int borrow_new_tensor(PyObject *object, struct loan *loan, ferry_segment *segment)
{
    if (!Py_IS_TYPE(object, (PyTypeObject *)torch_tensor_type))
        return 0;
    PyObject *is_cpu = PyObject_GetAttr(object, is_cpu_name);
    PyObject *size = is_cpu == Py_True ? PyObject_GetAttr(object, nbytes_name) : NULL;
    PyObject *address = size ? PyObject_CallMethodObjArgs(object, data_ptr_name, NULL) : NULL;
    if (address) {
        loan->owner = Py_NewRef(object);
        segment->size = PyLong_AsSize_t(size);
        segment->data = PyLong_AsVoidPtr(address);
    }
    Py_XDECREF(address);
    Py_XDECREF(size);
    Py_XDECREF(is_cpu);
    return PyErr_Occurred() ? -1 : loan->owner != NULL;
}

int borrow_memory(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment)
{
    if (PyObject_CheckBuffer(object)) {
        if (borrow_buffer(object, writable, loan, segment) == 0)
            return 0;
        /* Some arrays offer a buffer for only some dtypes or devices, and DLPack for the rest. */
        if (loan->view.obj ||
            !(PyErr_ExceptionMatches(PyExc_BufferError) || PyErr_ExceptionMatches(PyExc_TypeError)))
            return -1;
        saved_error refusal = save_error();
        const int has_dlpack = has_attribute(object, "__dlpack__");
        if (!has_dlpack || (has_dlpack > 0 && dtype_holds_objects(object) > 0)) {
            restore_error(refusal);
            return -1;
        }
        discard_error(refusal);
        return has_dlpack < 0 ? -1 : borrow_dlpack(object, writable, loan, segment);
    }

    /* torch's DLPack refuses parameters, loses lazy signs and does not hold the storage. */
    if (!torch_tensor_type && load_torch_support(object) < 0)
        return -1;
    if (torch_tensor_type && PyObject_TypeCheck(object, (PyTypeObject *)torch_tensor_type))
        return borrow_torch(object, writable, loan, segment);

    const int has_dlpack = has_attribute(object, "__dlpack__");
    if (has_dlpack)
        return has_dlpack < 0 ? -1 : borrow_dlpack(object, writable, loan, segment);
    raise_wrong_type("expected an object with the buffer protocol or DLPack", object);
    return -1;
}

int borrow_plain(PyObject *object, bool writable, struct loan *loan, ferry_segment *segment)
{
    int rc = borrow_memory(object, writable, loan, segment);
    if (rc == 0 && (segment->layout || loan->is_host_bounce)) {
        PyErr_SetString(PyExc_ValueError, "expected contiguous host memory");
        rc = -1;
    }
    segment_free_layout(segment);
    return rc;
}

int borrow_checksums(PyObject *object, size_t count, struct loan *loan, uint32_t **checksums)
{
    Py_buffer *view = &loan->view;
    if (PyObject_GetBuffer(object, view, PyBUF_WRITABLE) < 0)
        return -1;
    if ((size_t)view->len != count * sizeof(uint32_t) ||
        (count && (uintptr_t)view->buf % _Alignof(uint32_t))) {
        PyErr_Format(PyExc_ValueError, "checksums must be an array of %zu 32-bit items", count);
        return -1;
    }
    *checksums = view->buf;
    return 0;
}
