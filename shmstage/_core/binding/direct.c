/* `_core.direct_put` and `_core.direct_get`: decorators for a method that only passes its arguments on to `self._core`.
 * They make its usual calls without a Python frame, which would cost as much as the fast path's own work.
 * The class still shows the plain function, and that also gets every unusual call. */
#include "binding.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function;
    PyObject *weak_references;
} Direct;

static PyObject *core_name, *timeout_name;

/* The `timeout` of a call that has no other keyword, or else NULL. */
static PyObject *only_timeout(PyObject *const *values, PyObject *keywords) {
    if (!keywords)
        return Py_None;
    return PyTuple_GET_SIZE(keywords) == 1 && PyTuple_GET_ITEM(keywords, 0) == timeout_name ? values[0] : NULL;
}

/* The container's `_core`, which is a slot, or NULL. The lookup of its offset is done once. */
static inline PyObject *core_of(PyObject *container) {
    static PyTypeObject *owner;
    static Py_ssize_t offset;
    if (!owner) {
        PyObject *slot = PyObject_GetAttr((PyObject *)Py_TYPE(container), core_name);
        if (!slot || !Py_IS_TYPE(slot, &PyMemberDescr_Type)) {
            PyErr_Clear();
            Py_XDECREF(slot);
            return NULL;
        }
        offset = ((PyMemberDescrObject *)slot)->d_member->offset;
        owner = PyDescr_TYPE(slot); /* which our reference to the slot keeps alive */
    }
    for (PyTypeObject *type = Py_TYPE(container); type; type = type->tp_base)
        if (type == owner)
            return *(PyObject **)((char *)container + offset);
    return NULL;
}

/* `first` is the value to put or the `copy` of a get, or NULL if the call has too many or too few arguments. */
static inline PyObject *pass_on(Direct *self, PyObject *const *args, size_t flagged_count, PyObject *keywords,
                                PyObject *first, __typeof__(handle_put) *method) {
    if (PyErr_CheckSignals()) /* as a Python frame would, or a loop in C could not be interrupted */
        return NULL;
    PyObject *timeout = first ? only_timeout(args + PyVectorcall_NARGS(flagged_count), keywords) : NULL;
    PyObject *core = timeout ? core_of(args[0]) : NULL;
    if (!core || !Py_IS_TYPE(core, &HandleType))
        return PyObject_Vectorcall(self->function, args, flagged_count, keywords);
    PyObject *result = method((Handle *)Py_NewRef(core), (PyObject *[]){first, timeout}, 2);
    Py_DECREF(core);
    return result;
}

static PyObject *call_put(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    PyObject *values = PyVectorcall_NARGS(flagged_count) == 2 ? args[1] : NULL;
    return pass_on((Direct *)self, args, flagged_count, keywords, values, handle_put);
}

static PyObject *call_get(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    PyObject *copy = count == 1 ? Py_None : count == 2 ? args[1] : NULL;
    return pass_on((Direct *)self, args, flagged_count, keywords, copy, handle_get);
}

static PyObject *direct_new(PyObject *function, vectorcallfunc call) {
    if ((!core_name && !(core_name = PyUnicode_InternFromString("_core"))) ||
        (!timeout_name && !(timeout_name = PyUnicode_InternFromString("timeout"))))
        return NULL;
    Direct *self = PyObject_New(Direct, &DirectType);
    if (self) {
        self->call = call;
        self->weak_references = NULL;
        self->function = Py_NewRef(function);
    }
    return (PyObject *)self;
}

PyObject *direct_put(PyObject *module, PyObject *function) { return direct_new(function, call_put); }
PyObject *direct_get(PyObject *module, PyObject *function) { return direct_new(function, call_get); }

static void direct_dealloc(Direct *self) {
    PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->function);
    PyObject_Free(self);
}

static PyObject *bind(PyObject *self, PyObject *instance, PyObject *owner) {
    return instance ? PyMethod_New(self, instance) : Py_NewRef(((Direct *)self)->function);
}

/* A bound method takes its name, its docstring and its signature from here. */
static PyObject *attribute(PyObject *self, PyObject *name) {
    PyObject *function = ((Direct *)self)->function;
    if (!PyUnicode_CompareWithASCIIString(name, "__reduce_ex__"))
        return PyObject_GenericGetAttr(self, name);
    return PyUnicode_CompareWithASCIIString(name, "__wrapped__") ? PyObject_GetAttr(function, name)
                                                                 : Py_NewRef(function);
}

/* It unpickles as the plain function. */
static PyObject *reduce(Direct *self, PyObject *protocol) {
    PyObject *copy = PyImport_ImportModule("copy");
    PyObject *recipe = copy ? Py_BuildValue("N(O)", PyObject_GetAttrString(copy, "copy"), self->function) : NULL;
    Py_XDECREF(copy);
    return recipe;
}

PyTypeObject DirectType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Direct",
    .tp_basicsize = sizeof(Direct),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Direct, call),
    .tp_call = PyVectorcall_Call,
    .tp_weaklistoffset = offsetof(Direct, weak_references),
    .tp_methods = (PyMethodDef[]){{"__reduce_ex__", (PyCFunction)reduce, METH_O, NULL}, {0}},
    .tp_descr_get = bind,
    .tp_getattro = attribute,
    .tp_dealloc = (destructor)direct_dealloc,
};
