/* Reading the caller's values. Input that already fits the schema is recognised here. Anything else
 * goes to `callbacks.convert`, which alone decides what is allowed and words the errors. */
#include "binding.h"

static bool fits(const Component *c, int rank, const npy_intp *dims) {
    if (c->rank < 0)
        return rank <= RANK_LIMIT;
    for (int axis = 0; rank == c->rank && axis < rank; axis++)
        if (c->dims[axis] >= 0 && c->dims[axis] != dims[axis])
            return false;
    return rank == c->rank;
}

static bool same_dtype(PyArray_Descr *a, PyArray_Descr *b) {
    return a == b || (a->type_num == b->type_num && PyArray_EquivTypes(a, b));
}

static const Component *component_of(const Element *e, const Source *source) {
    return e->handle->components ? &e->handle->components[source->index] : NULL;
}

static void set_shape(Source *source, int rank, const npy_intp *dims) {
    source->rank = rank;
    source->nbytes = (u64)PyDataType_ELSIZE(source->dtype);
    for (int axis = 0; axis < rank; axis++)
        source->nbytes *= (u64)(source->dims[axis] = dims[axis]);
}

/* Without a schema, only dtypes that `callbacks.convert` has approved lately are known, unless it has just done so. */
static bool set_dtype(Element *e, Source *source, PyArray_Descr *given, bool is_approved) {
    const Component *c = component_of(e, source);
    source->dtype = c ? c->dtype : (PyArray_Descr *)Py_NewRef(given);
    if (c)
        return true;
    PyObject *texts = e->handle->dtype_texts, *key = (PyObject *)given;
    if (!(source->text = is_approved ? PyObject_GetItem(texts, key) : Py_XNewRef(PyDict_GetItem(texts, key))))
        return false;
    if (strncmp(PyBytes_AS_STRING(source->text), "ml_dtypes.", 10) == 0)
        e->flags |= RECORD_ML_DTYPES;
    return true;
}

static void set_array(Source *source, PyArrayObject *array, int skipped_axes, bool has_our_dtype) {
    source->owner = Py_NewRef(array);
    set_shape(source, PyArray_NDIM(array) - skipped_axes, PyArray_DIMS(array) + skipped_axes);
    if (PyArray_IS_C_CONTIGUOUS(array) && has_our_dtype)
        source->data = PyArray_DATA(array);
}

static bool recognise_scalar(const Component *c, Source *source, PyObject *value) {
    if (c->rank > 0)
        return false;
    source->dtype = c->dtype;
    set_shape(source, 0, NULL);
    source->data = (const char *)&source->scalar;
    if (number_pack(value, c->dtype, &source->scalar))
        return true;
    if (!(source->owner = string_pack(value, c->dtype)))
        return false;
    source->variable = true;
    source->data = PyBytes_AS_STRING(source->owner);
    source->nbytes = (u64)PyBytes_GET_SIZE(source->owner);
    return true;
}

static bool recognise_array(Element *e, Source *source, PyArrayObject *array) {
    const Component *c = component_of(e, source);
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array));
    /* Comparing and hashing dtypes can run Python, so the array itself is looked at afterwards. */
    bool known = !PyDataType_REFCHK(dtype) && (!c || same_dtype(dtype, c->dtype)) &&
                 set_dtype(e, source, dtype, false) && PyArray_DESCR(array) == dtype &&
                 PyArray_NDIM(array) <= RANK_LIMIT && (!c || fits(c, PyArray_NDIM(array), PyArray_DIMS(array)));
    if (known)
        set_array(source, array, 0, true);
    Py_DECREF(dtype);
    return known;
}

/* A small record is copied under the lock, where nobody can ask whether a tensor is still in place. So it is copied
 * now. `write_large` asks for the others. */
static bool copy_if_small(Source *source) {
    if (!source->data || source->nbytes > SMALL_RECORD)
        return true;
    Py_SETREF(source->owner, PyBytes_FromStringAndSize(source->data, (Py_ssize_t)source->nbytes));
    source->data = source->owner ? PyBytes_AS_STRING(source->owner) : NULL;
    return source->owner;
}

static bool secure(Source *source) {
    PyObject *base = tensor_behind(source->owner);
    return !base || (tensor_is_in_place(base) && copy_if_small(source));
}

static bool recognise(Element *e, Source *source, PyObject *value) {
    if (PyArray_CheckExact(value))
        return recognise_array(e, source, (PyArrayObject *)value) && secure(source);
    if (!is_tensor(value))
        return e->handle->components && recognise_scalar(component_of(e, source), source, value);
    PyObject *array = tensor_array(NULL, value);
    bool known = array && PyArray_CheckExact(array) && recognise_array(e, source, (PyArrayObject *)array) &&
                 copy_if_small(source);
    Py_XDECREF(array);
    return known;
}

static bool element_start(Element *e, Handle *self, Py_ssize_t count, PyObject *indices) {
    bool few = (size_t)count <= sizeof e->first_sources / sizeof(Source);
    e->handle = self;
    e->flags = 0;
    e->rows = 1;
    e->sources = few ? e->first_sources : PyMem_Malloc((size_t)count * sizeof(Source));
    e->count = e->sources ? count : 0;
    for (Py_ssize_t i = 0; i < e->count; i++) {
        memset(&e->sources[i], 0, offsetof(Source, dims));
        e->sources[i].index = (uint16_t)(indices == Py_None ? i : PyLong_AsLong(PyTuple_GET_ITEM(indices, i)));
    }
    mask_read(self, indices, e->mask);
    return e->sources || PyErr_NoMemory();
}

void element_clear(Element *e) {
    for (Py_ssize_t i = 0; i < e->count; i++) {
        Py_XDECREF(e->sources[i].owner);
        Py_XDECREF(e->sources[i].text);
        if (!e->handle->components)
            Py_XDECREF(e->sources[i].dtype);
    }
    if (e->sources != e->first_sources)
        PyMem_Free(e->sources);
}

static bool recognise_all(Element *e, Handle *self, PyObject *values) {
    Structure structure = self->structure;
    bool single = structure == AS_ARRAY || (structure == AS_GIVEN && (PyArray_CheckExact(values) || is_tensor(values)));
    Py_ssize_t count = single                       ? 1
                       : structure == AS_DICT       ? (PyDict_CheckExact(values) ? PyDict_GET_SIZE(values) : 0)
                       : PyTuple_CheckExact(values) ? PyTuple_GET_SIZE(values)
                       : PyList_CheckExact(values)  ? PyList_GET_SIZE(values)
                                                    : 0;
    if (!count || count > COMPONENT_LIMIT || (structure != AS_GIVEN && count != self->component_count))
        return false;
    bool known = element_start(e, self, count, Py_None);
    e->flags = single ? RECORD_SINGLE : 0;
    for (Py_ssize_t i = 0; known && i < count; i++) {
        PyObject *value = single                                      ? values
                          : structure == AS_DICT                      ? PyDict_GetItem(values, self->components[i].name)
                          : PySequence_Fast_GET_SIZE(values) == count ? PySequence_Fast_GET_ITEM(values, i)
                                                                      : NULL;
        Py_XINCREF(value);
        known = value && recognise(e, &e->sources[i], value);
        Py_XDECREF(value);
    }
    if (!known && PyErr_ExceptionMatches(PyExc_Exception)) /* Python will meet it again, and say more */
        PyErr_Clear();
    if (!known)
        element_clear(e);
    return known;
}

static bool recognise_nested(Element *e, Handle *self, PyObject *values) {
    PyObject *leaves = PyObject_CallMethod(self->callbacks, "flatten", "(O)", values);
    bool known = leaves && recognise_all(e, self, leaves);
    Py_XDECREF(leaves);
    return known;
}

/* `checked` is an array that only we can reach, or (dtype, shape, payloads) for strings, or (dtype, shape, None) to
 * reserve. */
static bool adopt_source(Element *e, Source *source, PyObject *checked, bool many) {
    if (PyArray_Check(checked)) {
        PyArrayObject *array = (PyArrayObject *)checked;
        if (!set_dtype(e, source, PyArray_DESCR(array), true))
            return false;
        set_array(source, array, many, same_dtype(PyArray_DESCR(array), source->dtype));
        e->rows = many ? (u64)PyArray_DIM(array, 0) : 1;
        return many || secure(source); /* Python has copied a tensor of many rows */
    }
    PyObject *dtype, *shape, *payloads;
    npy_intp dims[RANK_LIMIT];
    if (!PyArg_ParseTuple(checked, "O!OO", &PyArrayDescr_Type, &dtype, &shape, &payloads) ||
        !set_dtype(e, source, (PyArray_Descr *)dtype, true))
        return false;
    int rank = PyArray_IntpFromSequence(shape, dims, RANK_LIMIT);
    if (rank < 0 || rank > RANK_LIMIT)
        return false;
    set_shape(source, rank, dims);
    if ((source->variable = payloads != Py_None)) {
        source->owner = Py_NewRef(payloads);
        e->rows = (u64)PyList_GET_SIZE(payloads);
    }
    return true;
}

static bool adopt(Element *e, Handle *self, PyObject *sources, PyObject *indices, bool many) {
    bool adopted = element_start(e, self, PyList_GET_SIZE(sources), indices);
    for (Py_ssize_t i = 0; adopted && i < e->count; i++)
        adopted = adopt_source(e, &e->sources[i], PyList_GET_ITEM(sources, i), many);
    if (!adopted)
        element_clear(e);
    else if (e->rows)
        element_select_row(e, 0);
    return adopted;
}

bool element_adopt(Element *e, Handle *self, PyObject *sources) { return adopt(e, self, sources, Py_None, false); }

bool element_read(Element *e, Handle *self, PyObject *values, PyObject *indices, bool many) {
    if (!many && indices == Py_None) {
        if (self->structure == AS_NESTED ? recognise_nested(e, self, values) : recognise_all(e, self, values))
            return true;
        if (PyErr_Occurred())
            return false;
    }
    PyObject *sources, *converted = PyObject_CallMethod(self->callbacks, "convert", "OOi", values, indices, many);
    int single;
    bool read = converted && PyArg_ParseTuple(converted, "O!Op", &PyList_Type, &sources, &indices, &single) &&
                adopt(e, self, sources, indices, many);
    if (read && single)
        e->flags |= RECORD_SINGLE;
    Py_XDECREF(converted);
    return read;
}

void element_select_row(Element *e, u64 row) {
    for (Source *source = e->sources; source < e->sources + e->count; source++) {
        if (source->variable) {
            PyObject *payload = PyList_GET_ITEM(source->owner, row);
            source->data = PyBytes_AS_STRING(payload);
            source->nbytes = (u64)PyBytes_GET_SIZE(payload);
        } else if (row) {
            source->data = PyArray_BYTES((PyArrayObject *)source->owner) + row * source->nbytes;
        }
    }
}

void mask_read(const Handle *self, PyObject *indices, u64 *mask) {
    if (!mask_words(&self->s))
        return;
    memset(mask, 0, mask_words(&self->s) * sizeof(u64));
    Py_ssize_t count = indices == Py_None ? self->component_count : PyTuple_GET_SIZE(indices);
    for (Py_ssize_t i = 0; i < count; i++) {
        long index = indices == Py_None ? i : PyLong_AsLong(PyTuple_GET_ITEM(indices, i));
        mask[index / 64] |= (u64)1 << index % 64;
    }
}

bool key_read(Handle *self, PyObject *key, i64 *value) {
    int overflow = 1;
    if (PyLong_CheckExact(key))
        *value = PyLong_AsLongLongAndOverflow(key, &overflow);
    if (!overflow)
        return true;
    PyObject *checked = PyObject_CallMethod(self->callbacks, "key", "(O)", key);
    if (!checked)
        return false;
    *value = PyLong_AsLongLong(checked);
    Py_DECREF(checked);
    return true;
}
