/*
 * The checkpoint parsers, for bytes that Python has read. Its reads can be interrupted, and the
 * file that gave the header is the one that gives the tensors.
 */
#include "parts.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "checkpoint/folder.h"
#include "checkpoint/header.h"
#include "checkpoint/kinds.h"
#include "checkpoint/shard_index.h"
#include "errors.h"

enum { WORTH_RELEASING_GIL = 1 << 20, SHAPE_SLOTS = 64 };

/* A model has few dtypes and shapes, so its entries share those objects. */
typedef struct entry_maker {
    PyTypeObject *type;
    const ferry_header *header;
    PyObject *dtypes[FERRY_DTYPE_COUNT];
    PyObject *shapes[SHAPE_SLOTS];
    const ferry_header_tensor *shaped_like[SHAPE_SLOTS];
} entry_maker;

static PyObject *string_of(ferry_text text)
{
    return PyUnicode_DecodeUTF8(text.data, (Py_ssize_t)text.size, NULL);
}

static ferry_text head_of(const Py_buffer *view)
{
    return (ferry_text){view->buf, ferry_min((size_t)view->len, FERRY_HEAD_BYTES)};
}

/* Set an item of a new tuple or list, or clear the container if the item could not be made. */
static void set_item(PyObject **container, size_t index, PyObject *item)
{
    if (!item)
        Py_CLEAR(*container);
    else if (PyList_Check(*container))
        PyList_SetItem(*container, (Py_ssize_t)index, item);
    else
        PyTuple_SetItem(*container, (Py_ssize_t)index, item);
}

/* A borrowed reference. */
static PyObject *shape_of(entry_maker *maker, const ferry_header_tensor *tensor)
{
    const int64_t *shapes = maker->header->shapes, *sizes = shapes + tensor->shape_at;
    const size_t bytes = tensor->dimensions * sizeof *sizes;
    const size_t slot = ferry_crc32(0, sizes, bytes) % SHAPE_SLOTS;
    const ferry_header_tensor *known = maker->shaped_like[slot];
    if (known && known->dimensions == tensor->dimensions &&
        memcmp(shapes + known->shape_at, sizes, bytes) == 0)
        return maker->shapes[slot];
    PyObject *shape = PyTuple_New(tensor->dimensions);
    for (size_t i = 0; shape && i < tensor->dimensions; i++)
        set_item(&shape, i, PyLong_FromLongLong(sizes[i]));
    Py_XDECREF(maker->shapes[slot]);
    maker->shaped_like[slot] = tensor;
    return maker->shapes[slot] = shape;
}

static PyObject *make_entry(entry_maker *maker, const ferry_header_tensor *tensor)
{
    PyObject **dtype = &maker->dtypes[tensor->dtype - ferry_dtypes];
    if (!*dtype)
        *dtype = PyUnicode_InternFromString(tensor->dtype->name);
    PyObject *shape = *dtype ? shape_of(maker, tensor) : NULL;
    PyObject *arguments =
        shape ? Py_BuildValue("((s#OOKK))", tensor->name.data, (Py_ssize_t)tensor->name.size,
                              *dtype, shape, (unsigned long long)tensor->offset,
                              (unsigned long long)tensor->size)
              : NULL;
    /* tuple.__new__, since a named tuple's own is written in Python. */
    const newfunc new_tuple = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    PyObject *entry = arguments ? new_tuple(maker->type, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    if (entry) /* It can be in no cycle, and thousands of them would slow the collector. */
        PyObject_GC_UnTrack(entry);
    return entry;
}

static PyObject *make_entries(const ferry_header *header, PyTypeObject *type)
{
    entry_maker maker = {.type = type, .header = header};
    PyObject *entries = PyList_New((Py_ssize_t)header->tensor_count);
    for (size_t i = 0; entries && i < header->tensor_count; i++)
        set_item(&entries, i, make_entry(&maker, &header->tensors[i]));
    for (size_t i = 0; i < FERRY_DTYPE_COUNT; i++)
        Py_XDECREF(maker.dtypes[i]);
    for (size_t i = 0; i < SHAPE_SLOTS; i++)
        Py_XDECREF(maker.shapes[i]);
    return entries;
}

/* Clears the dict on failure. value may be NULL, for one that could not be made. */
static void put(PyObject **dict, ferry_text name, PyObject *value)
{
    PyObject *key = value ? string_of(name) : NULL;
    if (!key || PyDict_SetItem(*dict, key, value) < 0)
        Py_CLEAR(*dict);
    Py_XDECREF(key);
}

static PyObject *make_metadata(const ferry_header *header)
{
    PyObject *metadata = header->has_metadata ? PyDict_New() : Py_NewRef(Py_None);
    for (size_t i = 0; metadata && i < header->metadata_count; i++) {
        PyObject *value = string_of(header->metadata[i].value);
        put(&metadata, header->metadata[i].key, value);
        Py_XDECREF(value);
    }
    return metadata;
}

static PyObject *make_checksums(const ferry_header *header)
{
    if (!header->has_checksums)
        return Py_NewRef(Py_None);
    PyObject *checksums = PyTuple_New((Py_ssize_t)header->tensor_count);
    for (size_t i = 0; checksums && i < header->tensor_count; i++)
        set_item(&checksums, i, PyLong_FromUnsignedLong(header->tensors[i].checksum));
    return checksums;
}

static int compare_ranks(const void *first, const void *second)
{
    const ferry_header_tensor *a = first, *b = second;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static PyObject *make_header(ferry_header *header, PyTypeObject *entry_type)
{
    if (header->has_ranks && header->tensor_count)
        qsort(header->tensors, header->tensor_count, sizeof *header->tensors, compare_ranks);
    PyObject *entries = make_entries(header, entry_type);
    PyObject *metadata = entries ? make_metadata(header) : NULL;
    PyObject *checksums = metadata ? make_checksums(header) : NULL;
    return Py_BuildValue("NNN", entries, metadata, checksums);
}

/* Only a bytearray will do, since a NUL follows its bytes. The view keeps it from being resized. */
static int view_bytearray(PyObject *object, void *view)
{
    if (!object) {
        PyBuffer_Release(view);
        return 1;
    }
    if (!PyByteArray_Check(object)) {
        raise_wrong_type("text must be a bytearray", object);
        return 0;
    }
    return PyObject_GetBuffer(object, view, PyBUF_WRITABLE) < 0 ? 0 : Py_CLEANUP_SUPPORTED;
}

static PyObject *parse_header(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer text;
    unsigned long long file_size;
    PyObject *path;
    int checks;
    PyTypeObject *entry_type;
    if (!PyArg_ParseTuple(args, "O&KO&pO!:parse_header", view_bytearray, &text, &file_size,
                          PyUnicode_FSConverter, &path, &checks, &PyType_Type, &entry_type))
        return NULL;
    const char *name = PyBytes_AsString(path);
    ferry_header header;
    PyThreadState *thread = text.len >= WORTH_RELEASING_GIL ? PyEval_SaveThread() : NULL;
    const int rc = ferry_header_parse(text.buf, (size_t)text.len, file_size, checks, name, &header);
    if (thread)
        PyEval_RestoreThread(thread);
    PyObject *result = rc < 0 ? raise_last_store_error()
                       : PyType_IsSubtype(entry_type, &PyTuple_Type)
                           ? make_header(&header, entry_type)
                           : PyErr_Format(PyExc_TypeError, "entry_type must be a kind of tuple");
    ferry_header_destroy(&header);
    PyBuffer_Release(&text);
    Py_DECREF(path);
    return result;
}

static PyObject *make_weight_map(const ferry_shard_index *index)
{
    PyObject *paths = PyList_New((Py_ssize_t)index->shard_count);
    for (size_t i = 0; paths && i < index->shard_count; i++)
        set_item(&paths, i, PyUnicode_DecodeFSDefault(index->shards[i].path));
    PyObject *shard_of = paths ? PyDict_New() : NULL;
    const ferry_listing *listings = index->listings.items;
    for (size_t i = 0; shard_of && i < index->listings.count; i++)
        put(&shard_of, listings[i].name,
            PyList_GetItem(paths, ferry_shard_of(index, &listings[i]) - index->shards));
    Py_XDECREF(paths);
    return shard_of;
}

static PyObject *parse_index(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer text;
    PyObject *path;
    if (!PyArg_ParseTuple(args, "O&O&:parse_index", view_bytearray, &text, PyUnicode_FSConverter,
                          &path))
        return NULL;
    const char *name = PyBytes_AsString(path);
    ferry_shard_index index;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = ferry_shard_index_parse(text.buf, (size_t)text.len, name, &index);
    if (rc == 0)
        rc = ferry_shard_index_locate(&index, name);
    PyEval_RestoreThread(thread);
    PyObject *result =
        rc < 0 ? raise_last_store_error()
               : Py_BuildValue("NK", make_weight_map(&index), (unsigned long long)index.total_size);
    ferry_shard_index_destroy(&index);
    PyBuffer_Release(&text);
    Py_DECREF(path);
    return result;
}

static PyObject *examine_head(PyObject *args, bool is_index)
{
    Py_buffer head;
    unsigned long long file_size;
    PyObject *path;
    if (!PyArg_ParseTuple(args, "y*KO&", &head, &file_size, PyUnicode_FSConverter, &path))
        return NULL;
    size_t length = 0;
    const char *name = PyBytes_AsString(path);
    const int rc = is_index ? ferry_shard_index_check_head(head_of(&head), file_size, name)
                            : ferry_header_length(head_of(&head), file_size, name, &length);
    PyObject *result = rc < 0     ? raise_last_store_error()
                       : is_index ? Py_NewRef(Py_None)
                                  : PyLong_FromSize_t(length);
    PyBuffer_Release(&head);
    Py_DECREF(path);
    return result;
}

static PyObject *header_length(PyObject *Py_UNUSED(module), PyObject *args)
{
    return examine_head(args, false);
}

static PyObject *check_index_head(PyObject *Py_UNUSED(module), PyObject *args)
{
    return examine_head(args, true);
}

static PyObject *identify_head(PyObject *Py_UNUSED(module), PyObject *object)
{
    Py_buffer head;
    if (PyObject_GetBuffer(object, &head, PyBUF_SIMPLE) < 0)
        return NULL;
    const ferry_kind kind = ferry_identify(head_of(&head));
    PyBuffer_Release(&head);
    return PyLong_FromLong(kind);
}

static PyObject *describe_kind(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned char kind;
    return PyArg_ParseTuple(args, "b", &kind) ? PyUnicode_FromString(ferry_describe_kind(kind))
                                              : NULL;
}

static PyObject *find_in_folder(PyObject *Py_UNUSED(module), PyObject *object)
{
    PyObject *path;
    if (!PyUnicode_FSConverter(object, &path))
        return NULL;
    const char *name = PyBytes_AsString(path);
    char *found;
    PyThreadState *thread = PyEval_SaveThread();
    const int rc = ferry_find_model(name, &found);
    PyEval_RestoreThread(thread);
    PyObject *result = rc < 0 ? raise_last_error(object) : PyUnicode_DecodeFSDefault(found);
    free(found);
    Py_DECREF(path);
    return result;
}

static PyObject *refuse_missing_shards(PyObject *Py_UNUSED(module), PyObject *object)
{
    PyObject *path;
    if (!PyUnicode_FSConverter(object, &path))
        return NULL;
    const char *name = PyBytes_AsString(path);
    ferry_folder folder;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = ferry_folder_list(name, &folder);
    if (rc == 0)
        rc = ferry_refuse_missing_shards(name, folder.names, folder.count);
    ferry_folder_destroy(&folder);
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    return rc < 0 ? raise_last_error(object) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"identify_head", identify_head, METH_O,
     "identify_head(head, /)\n--\n\nThe number of a file's kind."},
    {"describe_kind", describe_kind, METH_VARARGS,
     "describe_kind(kind, /)\n--\n\nWhat such a file is."},
    {"header_length", header_length, METH_VARARGS,
     "header_length(head, file_size, path, /)\n--\n\nHow long a safetensors file's JSON is."},
    {"parse_header", parse_header, METH_VARARGS,
     "parse_header(text, file_size, path, check, entry_type, /)\n--\n\n"
     "The fields of a Header. The text is overwritten."},
    {"check_index_head", check_index_head, METH_VARARGS,
     "check_index_head(head, file_size, path, /)\n--\n\nRefuse a file that can't be an index."},
    {"parse_index", parse_index, METH_VARARGS,
     "parse_index(text, path, /)\n--\n\n"
     "Each tensor's shard, and their total size. The text is overwritten."},
    {"find_in_folder", find_in_folder, METH_O,
     "find_in_folder(path, /)\n--\n\nA folder's index or only file."},
    {"refuse_missing_shards", refuse_missing_shards, METH_O,
     "refuse_missing_shards(folder, /)\n--\n\nSee that each numbered set of shards is whole."},
    {0},
};

int checkpoint_add_to_module(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
