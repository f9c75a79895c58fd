/* The pickle of a plain object: numbers, strings, functions and ordinary arrays, in a few tuples, lists and dicts. Most
 * small messages are such. It needs no Python of ours to make or to load, as each array is an out-of-band buffer. */
#include "binding.h"

enum { MOST_CONTAINERS = 64, MOST_ARRAYS = 32 }; /* these bound the search, also of what contains itself */

typedef struct {
    unsigned containers_left;
    Py_ssize_t count, most; /* of arrays */
    PyObject *arrays[MOST_ARRAYS];
    PyObject *stand_in; /* a PickleBuffer */
} Search;

static bool is_scalar(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

/* It is pickled by its name. */
static bool is_function(PyObject *value) {
    return PyFunction_Check(value) || (PyCFunction_CheckExact(value) && PyCFunction_GET_SELF(value) &&
                                       PyModule_Check(PyCFunction_GET_SELF(value)));
}

/* One that occurs twice must arrive as one object, which only a real pickler sees to. */
static bool set_aside(Search *search, PyArrayObject *array) {
    PyArray_Descr *dtype = PyArray_DESCR(array);
    if (search->count == search->most || !PyArray_IS_C_CONTIGUOUS(array) || PyArray_NDIM(array) > RANK_LIMIT ||
        !PyArray_ISNUMBER(array) || !PyArray_ISNOTSWAPPED(array) || PyDataType_METADATA(dtype))
        return false;
    for (Py_ssize_t i = 0; i < search->count; i++)
        if (search->arrays[i] == (PyObject *)array)
            return false;
    search->arrays[search->count++] = Py_NewRef(array);
    return true;
}

static PyObject *without_arrays(Search *search, PyObject *value);

/* Like the next, it copies the container only once it has met an array. Making that copy may run any finalizer. */
static PyObject *items_without_arrays(Search *search, PyObject *sequence) {
    PyObject *copy = NULL;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(copy ? copy : sequence); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(copy ? copy : sequence, i);
        if (is_scalar(item))
            continue;
        PyObject *found = without_arrays(search, Py_NewRef(item));
        bool is_same = found == item;
        Py_DECREF(item);
        if (is_same) {
            Py_DECREF(found);
        } else if (!found || (!copy && !(copy = PySequence_List(sequence)))) {
            Py_XDECREF(found);
            Py_XDECREF(copy);
            return NULL;
        } else if (PyList_SetItem(copy, i, found)) {
            Py_DECREF(copy);
            return NULL;
        }
    }
    if (copy && PyTuple_CheckExact(sequence))
        Py_SETREF(copy, PyList_AsTuple(copy));
    else if (!copy)
        copy = Py_NewRef(sequence);
    return copy;
}

static PyObject *values_without_arrays(Search *search, PyObject *dict) {
    PyObject *copy = NULL, *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item);) {
        if (is_scalar(key) && is_scalar(item))
            continue;
        Py_INCREF(key);
        Py_INCREF(item);
        PyObject *found = is_scalar(key) ? without_arrays(search, item) : NULL;
        bool is_done =
            found == item || (found && (copy || (copy = PyDict_Copy(dict))) && !PyDict_SetItem(copy, key, found));
        Py_DECREF(key);
        Py_DECREF(item);
        Py_XDECREF(found);
        if (!is_done) {
            Py_XDECREF(copy);
            return NULL;
        }
    }
    return copy ? copy : Py_NewRef(dict);
}

/* The value with the stand-in in place of each array. NULL, usually with no error, if it is not plain. */
static PyObject *without_arrays(Search *search, PyObject *value) {
    if (is_scalar(value) || is_function(value))
        return Py_NewRef(value);
    if (PyArray_CheckExact(value))
        return set_aside(search, (PyArrayObject *)value) ? Py_NewRef(search->stand_in) : NULL;
    if (!search->containers_left)
        return NULL;
    search->containers_left--;
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
        return items_without_arrays(search, value);
    return PyDict_CheckExact(value) ? values_without_arrays(search, value) : NULL;
}

/* Takes over `bytes`. The array has one row if the pickle has out-of-band buffers, which tells its reader so. */
static PyObject *array_of(PyObject *bytes, bool has_buffers) {
    char *data;
    npy_intp dims[2] = {1};
    PyObject *array = bytes && !PyBytes_AsStringAndSize(bytes, &data, dims + 1)
                          ? PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(NPY_UINT8), 1 + has_buffers,
                                                 dims + !has_buffers, NULL, data, 0, NULL)
                          : NULL;
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(bytes)))
        Py_CLEAR(array);
    Py_XDECREF(bytes);
    return array;
}

/* `dumps` is (pickle.dumps, the names of its keywords, 5, a buffer_callback). functools.partial would be slower. */
static PyObject *dump(PyObject *dumps, PyObject *value, bool has_buffers) {
    PyObject *const *parts = &PyTuple_GET_ITEM(dumps, 0);
    return PyObject_Vectorcall(parts[0], (PyObject *[]){value, parts[2], parts[3]}, 2, has_buffers ? parts[1] : NULL);
}

/* (value, the most arrays, dumps, stand-in) -> the pickle and its arrays in a list, or None if the value is not plain
 */
PyObject *pack_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Search search;
    search.containers_left = MOST_CONTAINERS;
    search.count = 0;
    search.most = MIN(PyLong_AsSsize_t(args[1]) - 1, MOST_ARRAYS);
    search.stand_in = args[3];
    PyObject *plain = without_arrays(&search, args[0]);
    PyObject *pickled = plain ? array_of(dump(args[2], plain, search.count), search.count) : NULL;
    PyObject *list = pickled ? PyList_New(1 + search.count) : NULL;
    for (Py_ssize_t i = 0; list && i <= search.count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(i ? search.arrays[i - 1] : pickled));
    while (search.count)
        Py_DECREF(search.arrays[--search.count]);
    Py_XDECREF(pickled);
    Py_XDECREF(plain);
    return list || PyErr_Occurred() ? list : Py_NewRef(Py_None);
}
