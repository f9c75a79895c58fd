/* In the tests' build, each of these calls, in which Python can run, lets the tests run some. See faults.h. */
#pragma once

#ifdef SHMSTAGE_FAULTS
static inline void python_point(bool is_own_thread) {
    if (!faults.python_point)
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int signal = faults.python_point(is_own_thread);
    PyErr_Restore(type, error, traceback);
    if (signal) {
        faults.python_point = NULL; /* or the handler would run inside it */
        raise(signal);
    }
}

/* Some of the names are macros already, so each is first given a second name. */
#define KEEP(name)                                                                                                     \
    static inline __typeof__(&name) plain_##name(void) { return &name; }
#define THEN_PYTHON(name, ...)                                                                                         \
    ({                                                                                                                 \
        __auto_type result_ = plain_##name()(__VA_ARGS__);                                                             \
        python_point(true);                                                                                            \
        result_;                                                                                                       \
    })

/* clang-format off */
KEEP(PyObject_CallMethod) KEEP(Py_BuildValue) KEEP(PyArray_CopyInto) KEEP(PyArray_EquivTypes) KEEP(PyTuple_New)
KEEP(PyList_New) KEEP(PyDict_New) KEEP(PyDict_GetItem) KEEP(PyObject_GetItem) KEEP(PyErr_CheckSignals)
/* clang-format on */
#undef PyObject_CallMethod
#undef Py_BuildValue
#undef PyArray_CopyInto
#undef PyArray_EquivTypes
#define PyObject_CallMethod(...) THEN_PYTHON(PyObject_CallMethod, __VA_ARGS__)
#define Py_BuildValue(...) THEN_PYTHON(Py_BuildValue, __VA_ARGS__)
#define PyArray_CopyInto(...) (python_point(true), THEN_PYTHON(PyArray_CopyInto, __VA_ARGS__))
#define PyArray_EquivTypes(...) THEN_PYTHON(PyArray_EquivTypes, __VA_ARGS__)
#define PyTuple_New(size) (faults.starves ? PyErr_NoMemory() : THEN_PYTHON(PyTuple_New, size))
#define PyList_New(size) THEN_PYTHON(PyList_New, size)
#define PyDict_New() THEN_PYTHON(PyDict_New, )
#define PyDict_GetItem(...) (python_point(true), plain_PyDict_GetItem()(__VA_ARGS__)) /* its result is borrowed */
#define PyObject_GetItem(...) THEN_PYTHON(PyObject_GetItem, __VA_ARGS__)
#define PyErr_CheckSignals() THEN_PYTHON(PyErr_CheckSignals, )
#define PyEval_RestoreThread(thread) (PyEval_RestoreThread(thread), python_point(false)) /* other threads have run */
#endif
