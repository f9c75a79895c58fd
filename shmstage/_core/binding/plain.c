/* The pickle of a plain object, which has no arrays in it. Most small messages through a Queue are such. */
#include "binding.h"

static bool is_scalar(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

enum { MOST_CONTAINERS = 64 }; /* which bounds the search, also of one that contains itself */

/* A function is pickled by its name. */
static bool is_plain(PyObject *value, unsigned *containers_left) {
    if (is_scalar(value) || PyFunction_Check(value))
        return true;
    if (PyCFunction_CheckExact(value))
        return PyCFunction_GET_SELF(value) && PyModule_Check(PyCFunction_GET_SELF(value));
    if (!--*containers_left)
        return false;
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++)
            if (!is_plain(PySequence_Fast_GET_ITEM(value, i), containers_left))
                return false;
        return true;
    }
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_CheckExact(value) && PyDict_Next(value, &position, &key, &item);)
        if (!is_scalar(key) || !is_plain(item, containers_left))
            return false;
    return PyDict_CheckExact(value);
}

/* (value, pickle.dumps) -> a list of one array of bytes, or None if the value is not plain */
PyObject *pack_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!is_plain(args[0], &(unsigned){MOST_CONTAINERS}))
        Py_RETURN_NONE;
    PyObject *bytes = PyObject_CallFunction(args[1], "Oi", args[0], 5);
    char *data;
    Py_ssize_t length;
    if (!bytes || PyBytes_AsStringAndSize(bytes, &data, &length)) {
        Py_XDECREF(bytes);
        return NULL;
    }
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(NPY_UINT8), 1, &length, NULL, data, 0, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(bytes)))
        Py_CLEAR(array);
    Py_DECREF(bytes);
    PyObject *list = array ? PyList_New(1) : NULL;
    if (list)
        PyList_SET_ITEM(list, 0, array);
    else
        Py_XDECREF(array);
    return list;
}
