/* The pickle of a plain object, which has no arrays in it. Most small messages through a Queue are such. */
#include "binding.h"

static bool is_scalar(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

static bool is_plain(PyObject *value) {
    if (!PyDict_CheckExact(value))
        return is_scalar(value);
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);)
        if (!is_scalar(item))
            return false;
    return true;
}

/* (value, pickle.dumps) -> a list of one array of bytes, or None if the value is not plain */
PyObject *pack_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!is_plain(args[0]))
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
