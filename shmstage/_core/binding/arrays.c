/* Turning a record into arrays: copies, or views that keep it held. */
#include "binding.h"

#define VIEW_BYTES (16 * KIB) /* a smaller component is copied, so that keeping a label does not keep its image */
#define PRIVATE_VIEW_BYTES (64 * KIB) /* the same for a record that others may read, whose views cost more */

static PyArray_Descr *dtype_of(Handle *self, const Field *f) {
    if (self->components)
        return (PyArray_Descr *)Py_NewRef(self->components[f->index].dtype);
    if (f->text_length == 3 && !memcmp(field_text(f), "|u1", 3)) /* as every pickle is */
        return PyArray_DescrFromType(NPY_UINT8);
    PyObject *text = PyBytes_FromStringAndSize(field_text(f), f->text_length);
    PyObject *dtype = text ? PyObject_GetItem(self->text_dtypes, text) : NULL;
    Py_XDECREF(text);
    return (PyArray_Descr *)dtype;
}

static PyObject *new_array(Handle *self, const Field *f, char *data) {
    PyArray_Descr *dtype = dtype_of(self, f);
    PyObject *array = dtype ? PyArray_NewFromDescr(&PyArray_Type, dtype, f->rank, f->dims, NULL, data,
                                                   data ? NPY_ARRAY_CARRAY : 0, NULL)
                            : NULL;
    PyArrayObject *a = (PyArrayObject *)array;
    if (!a || f->variable || ((u64)PyArray_NBYTES(a) == f->nbytes && !PyDataType_REFCHK(PyArray_DESCR(a))))
        return array;
    Py_DECREF(array);
    self->problem = "record: a component does not match its dtype";
    return raise_status(self, ST_DAMAGED, NULL);
}

PyObject *field_copy(Handle *self, const Record *r, const Field *f) {
    PyObject *array = new_array(self, f, NULL);
    if (array && f->variable && is_one_string(r, f))
        return string_unpack(array, r, f);
    if (array && f->variable)
        return PyObject_CallMethod(self->callbacks, "decode", "Ny#", array, field_payload(r, f), (Py_ssize_t)f->nbytes);
    if (!array)
        return NULL;
    PyThreadState *thread = f->nbytes >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    copy_payload(PyArray_DATA((PyArrayObject *)array), field_payload(r, f), f->nbytes);
    if (thread)
        PyEval_RestoreThread(thread);
    return array;
}

PyObject *field_at(Handle *self, const Field *f, char *data, PyObject *base) {
    PyObject *array = new_array(self, f, data);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(base)))
        Py_CLEAR(array);
    return array;
}

static PyObject *field_copy_aligned(Handle *self, const Record *r, const Field *f) {
    PyObject *room = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(f->nbytes + LINE));
    if (!room)
        return NULL;
    char *data = (char *)round_up((uintptr_t)PyByteArray_AS_STRING(room), LINE);
    PyObject *array = field_at(self, f, memcpy(data, field_payload(r, f), f->nbytes), room);
    Py_DECREF(room);
    return array;
}

/* It is a copy if the payload does not begin a cache line, or if the record cannot be mapped again. */
static PyObject *field_view(Hold *view, const Record *r, const Field *f) {
    if (f->offset % LINE)
        return field_copy_aligned(view->handle, r, f);
    char *data;
    PyObject *region = region_new(view, field_payload(r, f), f->nbytes, &data);
    if (!region)
        return NULL;
    PyObject *array = region == Py_None ? field_copy(view->handle, r, f) : field_at(view->handle, f, data, region);
    Py_DECREF(region);
    return array;
}

PyObject *structured(const Handle *self, PyObject *arrays, bool single) {
    if (arrays && self->structure == AS_NESTED)
        return PyObject_CallMethod(self->callbacks, "join", "(N)", arrays);
    if (!arrays || (!single && self->structure != AS_DICT))
        return arrays;
    PyObject *element = single ? Py_NewRef(PyTuple_GET_ITEM(arrays, 0)) : PyDict_New();
    for (Py_ssize_t i = 0; !single && element && i < self->component_count; i++)
        if (PyDict_SetItem(element, self->components[i].name, PyTuple_GET_ITEM(arrays, i)))
            Py_CLEAR(element);
    Py_DECREF(arrays);
    return element;
}

/* Once views hold about as much as is left, reads copy instead. So a reader that keeps every array leaves the writers
 * room. */
static bool memory_is_short(Handle *self, u64 size) {
    const Header *h = self->s.h;
    u64 used = h->used, warm = h->warm, staged = h->nbytes, held = used > staged ? used - staged : 0;
    if (used + warm != self->free_bytes_at) {
        self->free_bytes = MIN(os_free_bytes(&self->s), self->s.range - MIN(used + warm, self->s.range));
        self->free_bytes_at = used + warm;
    }
    return self->free_bytes + warm < 4 * size + held + MIN(h->identity.memory_limit, held * 8);
}

/* How many of the mask's components come before this one. */
static Py_ssize_t count_before(const u64 *mask, u64 index) {
    Py_ssize_t before = index % 64 ? __builtin_popcountll(mask[index / 64] << (64 - index % 64)) : 0;
    for (u64 word = 0; word < index / 64; word++)
        before += __builtin_popcountll(mask[word]);
    return before;
}

static bool is_cheaper_to_copy(Handle *self, const Hold *view, const Field *f) {
    if (f->nbytes < (view->is_shared ? PRIVATE_VIEW_BYTES : VIEW_BYTES))
        return true;
    if (!view->is_shared || !self->copies_due)
        return false;
    self->copies_due--;
    return true;
}

static PyObject *field_out(Handle *self, Hold *view, const Record *r, const Field *f, Copying copying) {
    if (!view || f->variable || copying == COPY_ALWAYS || (copying == COPY_SMALL && is_cheaper_to_copy(self, view, f)))
        return field_copy(self, r, f);
    return field_view(view, r, f);
}

/* `view` holds the record, unless that is the read's own copy. */
PyObject *arrays_of(Handle *self, const Read *read, Hold *view, Copying copying) {
    const Segment *s = &self->s;
    const u64 *mask = read->selection.mask;
    /* The arrays of an element that was refused end up in a traceback, which may be kept for long. */
    if (view && (read->refused || (copying == COPY_SMALL && memory_is_short(self, block_size(read->record)))))
        copying = COPY_ALWAYS;
    PyObject *arrays =
        PyTuple_New(mask_words(s) ? count_before(mask, s->h->identity.key_components) : read->record->fields);
    Field *f;
    FOR_PARTS(s, part, read->record)
        FOR_FIELDS(s, f, part) {
            if (!arrays || !mask_includes(s, mask, f->index))
                continue;
            PyObject *array = field_out(self, view, part, f, copying);
            /* If there is no memory to copy it, a view will do. */
            if (!array && view && !f->variable && PyErr_ExceptionMatches(PyExc_MemoryError)) {
                PyErr_Clear();
                array = field_view(view, part, f);
            }
            if (array)
                PyTuple_SET_ITEM(arrays, mask_words(s) ? count_before(mask, f->index) : f->index, array);
            else
                Py_CLEAR(arrays);
        }
    return arrays;
}
