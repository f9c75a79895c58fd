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

static bool hold_floats(Held *held, PyObject *array, Py_ssize_t count, int flags) {
    if (PyObject_GetBuffer(array, &held->buffer, PyBUF_C_CONTIGUOUS | flags) < 0)
        return false;
    return (held->buffer.itemsize == sizeof(float) && held->buffer.len / held->buffer.itemsize == count) ||
           refuse("an array of floats has the wrong size");
}

static PyObject *look_up(PyObject *module, PyObject *args) {
    PyObject *to, *from, *values;
    int is_planar;
    HELD(target);
    HELD(source);
    HELD(table);
    if (!PyArg_ParseTuple(args, "OOOp", &to, &from, &values, &is_planar) || !hold_image(&source, from, false))
        return NULL;
    const Image *s = &source.image;
    const ptrdiff_t channels = s->depth == 1 ? 1 : 3;
    if (s->depth == 2)
        return refuse("the image is neither grey nor RGB");
    if (!hold_floats(&target, to, channels * s->height * s->width, PyBUF_WRITABLE) ||
        !hold_floats(&table, values, channels * 256, 0))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    look_up_image(target.buffer.buf, s, table.buffer.buf, is_planar);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *to_planes(PyObject *module, PyObject *args) {
    PyObject *to, *from;
    HELD(target);
    HELD(source);
    if (!PyArg_ParseTuple(args, "OO", &to, &from) || PyObject_GetBuffer(from, &source.buffer, PyBUF_C_CONTIGUOUS) < 0)
        return NULL;
    const ptrdiff_t pixels = source.buffer.len / (3 * sizeof(float));
    if (!hold_floats(&target, to, 3 * pixels, PyBUF_WRITABLE))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    split_planes(target.buffer.buf, source.buffer.buf, pixels);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *has_kernels(PyObject *module, PyObject *unused) { return PyBool_FromLong(has_avx2()); }

#ifdef __x86_64__
static PyObject *resize(PyObject *module, PyObject *args) {
    PyObject *to, *from;
    int filter, is_vertical_first;
    HELD(target);
    HELD(source);
    if (!PyArg_ParseTuple(args, "OOip", &to, &from, &filter, &is_vertical_first) || !hold_image(&target, to, true) ||
        !hold_image(&source, from, false))
        return NULL;
    const Image *t = &target.image, *s = &source.image;
    if (!has_avx2() || filter < LANCZOS || filter > BICUBIC || s->depth == 2 || t->depth != (s->depth == 1 ? 1 : 4))
        return refuse("there is no kernel for this resize");
    PyThreadState *thread = PyEval_SaveThread();
    bool has_memory = resize_image(t, s, filter, is_vertical_first);
    PyEval_RestoreThread(thread);
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *transform(PyObject *module, PyObject *args) {
    PyObject *to, *from;
    double m[6];
    int filter, clears;
    HELD(target);
    HELD(source);
    if (!PyArg_ParseTuple(args, "OO(dddddd)ip", &to, &from, m, m + 1, m + 2, m + 3, m + 4, m + 5, &filter, &clears) ||
        !hold_image(&target, to, true) || !hold_image(&source, from, false))
        return NULL;
    const Image *t = &target.image, *s = &source.image;
    if (!has_avx2() || (filter != BILINEAR && filter != BICUBIC) || t->depth != 4 || s->pixel_stride != 4)
        return refuse("there is no kernel for this transform");
    PyThreadState *thread = PyEval_SaveThread();
    transform_image(t, s, m, filter, clears);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}
#endif

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
    {"to_planes", to_planes, METH_VARARGS, NULL},
    {"has_kernels", has_kernels, METH_NOARGS, NULL},
#ifdef __x86_64__
    {"resize", resize, METH_VARARGS, NULL},
    {"transform", transform, METH_VARARGS, NULL},
#endif
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmstage._pixels", .m_methods = methods};

PyMODINIT_FUNC PyInit__pixels(void) { return PyModuleDef_Init(&definition); }
