/* A torch tensor's memory as an array. Its `numpy()` would make the caller's tensor unable to grow, for good, so this
 * goes through DLPack. The price is that another thread can free that memory by resizing the tensor while a put waits.
 * So the array's base is (the capsule, the tensor), by which a put notices that. */
#include "binding.h"

/* The start of what a capsule named "dltensor" points to, as the DLPack standard lays it out. */
typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t fast_paths;
    i64 *dims, *strides; /* in items; no strides means C order */
    u64 byte_offset;
} Exported;
enum { DEVICE_CPU = 1, DEVICE_PINNED = 3 };
enum { CODE_INT = 0, CODE_UINT = 1, CODE_FLOAT = 2, CODE_COMPLEX = 5, CODE_BOOL = 6 };

static PyObject *tensor_type, *to_dlpack, *detach_name, *is_neg_name, *is_conj_name;

/* (torch.Tensor, torch.utils.dlpack.to_dlpack) */
PyObject *learn_tensor_type(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!(detach_name = PyUnicode_InternFromString("detach")) ||
        !(is_neg_name = PyUnicode_InternFromString("is_neg")) ||
        !(is_conj_name = PyUnicode_InternFromString("is_conj")))
        return NULL;
    Py_XSETREF(to_dlpack, Py_NewRef(args[1]));
    Py_XSETREF(tensor_type, Py_NewRef(args[0]));
    Py_RETURN_NONE;
}

bool is_tensor(PyObject *value) { return (PyObject *)Py_TYPE(value) == tensor_type; }

static int type_number(const Exported *e) {
    static const int by_code_and_size[][5] = {
        [CODE_INT] = {NPY_INT8, NPY_INT16, NPY_INT32, NPY_INT64},
        [CODE_UINT] = {NPY_UINT8, NPY_UINT16, NPY_UINT32, NPY_UINT64},
        [CODE_FLOAT] = {0, NPY_FLOAT16, NPY_FLOAT32, NPY_FLOAT64},
        [CODE_COMPLEX] = {0, 0, 0, NPY_COMPLEX64, NPY_COMPLEX128},
    };
    if (e->code == CODE_BOOL)
        return NPY_BOOL;
    bool is_listed = e->code <= CODE_COMPLEX && e->fast_paths == 1 && e->bits >= 8 && __builtin_popcount(e->bits) == 1;
    int number = is_listed ? by_code_and_size[e->code][__builtin_ctz(e->bits) - 3] : 0;
    return number ? number : NPY_NOTYPE;
}

/* torch negates and conjugates some views only when they are used. */
static bool is_as_stored(PyObject *tensor, PyObject *question) {
    PyObject *answer = PyObject_CallMethodNoArgs(tensor, question);
    Py_XDECREF(answer);
    return answer == Py_False;
}

static PyObject *array_of(PyObject *tensor, PyObject *capsule) {
    const Exported *e = PyCapsule_GetPointer(capsule, "dltensor");
    if (!e)
        return NULL;
    if ((e->device_type != DEVICE_CPU && e->device_type != DEVICE_PINNED) || e->rank > NPY_MAXDIMS)
        return PyErr_Format(PyExc_BufferError, "the tensor is on another device, or has too many axes");
    int number = type_number(e);
    if (number == NPY_NOTYPE)
        return PyErr_Format(PyExc_TypeError, "NumPy lacks the tensor's dtype");
    if ((!e->data && PyArray_MultiplyList(e->dims, e->rank)) || !is_as_stored(tensor, is_neg_name) ||
        (e->code == CODE_COMPLEX && !is_as_stored(tensor, is_conj_name)))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    npy_intp strides[NPY_MAXDIMS];
    for (int axis = 0; e->strides && axis < e->rank; axis++)
        strides[axis] = e->strides[axis] * (e->bits / 8);
    PyObject *array = PyArray_NewFromDescr(
        &PyArray_Type, PyArray_DescrFromType(number), e->rank, e->dims, e->data && e->strides ? strides : NULL,
        e->data ? e->data + e->byte_offset : NULL, e->data ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (array && e->data && PyArray_SetBaseObject((PyArrayObject *)array, PyTuple_Pack(2, capsule, tensor)))
        Py_CLEAR(array);
    return array;
}

/* The detached tensor keeps the storage, whatever is assigned to the caller's meanwhile. */
PyObject *tensor_array(PyObject *module, PyObject *tensor) {
    PyObject *detached = PyObject_CallMethodNoArgs(tensor, detach_name);
    PyObject *capsule = detached ? PyObject_CallOneArg(to_dlpack, detached) : NULL;
    PyObject *array = capsule ? array_of(detached, capsule) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(detached);
    return array;
}

PyObject *tensor_behind(PyObject *array) {
    PyObject *base = array;
    while (base && PyArray_Check(base))
        base = PyArray_BASE((PyArrayObject *)base);
    return base && PyTuple_CheckExact(base) && PyTuple_GET_SIZE(base) == 2 &&
                   PyCapsule_IsValid(PyTuple_GET_ITEM(base, 0), "dltensor")
               ? base
               : NULL;
}

bool tensor_is_in_place(PyObject *base) {
    const Exported *e = PyCapsule_GetPointer(PyTuple_GET_ITEM(base, 0), "dltensor");
    PyObject *address = PyObject_CallMethod(PyTuple_GET_ITEM(base, 1), "data_ptr", NULL);
    bool is_in_place = address && PyLong_AsVoidPtr(address) == e->data + e->byte_offset;
    if (address && !is_in_place)
        PyErr_SetString(PyExc_RuntimeError,
                        "the tensor was resized while it was being put, so nothing was put. Put a clone of it.");
    Py_XDECREF(address);
    return is_in_place;
}

/* (array, offset, length) -> so many bytes of the memory that a tensor's array lies in, from that offset to its start
 */
PyObject *bytes_around(PyObject *module, PyObject *args) {
    PyArrayObject *array;
    Py_ssize_t offset, length;
    if (!PyArg_ParseTuple(args, "O!nn", &PyArray_Type, &array, &offset, &length))
        return NULL;
    PyObject *bytes = PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(NPY_UINT8), 1, &length, NULL,
                                           PyArray_BYTES(array) + offset, 0, NULL);
    if (bytes && PyArray_SetBaseObject((PyArrayObject *)bytes, Py_NewRef(array)))
        Py_CLEAR(bytes);
    return bytes;
}
