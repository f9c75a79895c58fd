/* shmstage._pixels: checks each call's arrays, and runs its loop without the GIL. _pixels.pyi describes the calls. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "pixels.h"

static PyObject *refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

/* An array that a call holds. It is released when it goes out of scope. */
typedef struct {
    Py_buffer buffer;
    Image image;
} Held;
static void release(Held *held) { PyBuffer_Release(&held->buffer); }
#define HELD(name) __attribute__((cleanup(release))) Held name = {0}

static bool hold_image(Held *held, PyObject *array, bool is_target) {
    Py_buffer *view = &held->buffer;
    if (PyObject_GetBuffer(array, view, is_target ? PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE : PyBUF_STRIDES) < 0)
        return false;
    if (view->ndim != 3 || view->itemsize != 1 || !view->len || view->shape[2] > 4)
        return refuse("an image is an array of bytes with three dimensions, and not empty");
    /* The stride of a dimension of one item may be anything. */
    ptrdiff_t depth = view->shape[2], stride = view->shape[1] > 1 ? view->strides[1] : depth;
    if ((stride != depth && stride != -depth) || (depth > 1 && view->strides[2] != 1))
        return refuse("an image's pixels must lie side by side");
    held->image = (Image){view->buf, view->shape[0], view->shape[1], depth, view->strides[0], stride};
    return true;
}

static PyObject *copy(PyObject *module, PyObject *args) {
    PyObject *to, *from;
    unsigned char padding;
    HELD(target);
    HELD(source);
    if (!PyArg_ParseTuple(args, "OOb", &to, &from, &padding) || !hold_image(&target, to, true) ||
        !hold_image(&source, from, false))
        return NULL;
    const Image *t = &target.image, *s = &source.image;
    if (t->height != s->height || t->width != s->width || (t->depth != s->depth && t->depth + s->depth != 7))
        return refuse("the images differ in size or depth");
    PyThreadState *thread = PyEval_SaveThread();
    bool is_even = copy_image(t, s, padding);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_even);
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmstage._pixels", .m_methods = methods};

PyMODINIT_FUNC PyInit__pixels(void) { return PyModuleDef_Init(&definition); }
