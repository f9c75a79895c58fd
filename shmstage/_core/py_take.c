/* get and peek: take a record, and turn it into arrays. */
#include "binding.h"

#define VIEW_BYTES (16 * KIB) /* a smaller component is copied, lest a kept label pin its image */

typedef enum { COPY_NEVER, COPY_ALWAYS, COPY_SMALL } Copying;
typedef struct {
    Handle *handle;
    PyObject *expected; /* None, or per component (dtype text, packed dimensions or None) */
} Reader;

static PyArray_Descr *dtype_of(Handle *self, const Field *f) {
    if (self->components)
        return (PyArray_Descr *)Py_NewRef(self->components[f->index].dtype);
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
    if (array && f->variable)
        return PyObject_CallMethod(self->rules, "decode", "Ny#", array, field_payload(r, f), (Py_ssize_t)f->nbytes);
    if (!array)
        return NULL;
    PyThreadState *thread = f->nbytes >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    copy_payload(PyArray_DATA((PyArrayObject *)array), field_payload(r, f), f->nbytes);
    if (thread)
        PyEval_RestoreThread(thread);
    return array;
}

PyObject *field_view(Hold *hold, const Record *r, const Field *f) {
    PyObject *array = new_array(hold->handle, f, field_payload(r, f));
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(hold)))
        Py_CLEAR(array);
    return array;
}

/* Takes over `arrays`, a tuple of every component. */
PyObject *structured(const Handle *self, PyObject *arrays, bool single) {
    if (!arrays || (!single && self->structure != AS_DICT))
        return arrays;
    PyObject *element = single ? Py_NewRef(PyTuple_GET_ITEM(arrays, 0)) : PyDict_New();
    for (Py_ssize_t i = 0; !single && element && i < self->component_count; i++)
        if (PyDict_SetItem(element, self->components[i].name, PyTuple_GET_ITEM(arrays, i)))
            Py_CLEAR(element);
    Py_DECREF(arrays);
    return element;
}

static bool field_is(const Field *f, PyObject *expected) {
    PyObject *text = PyTuple_GET_ITEM(expected, 0), *shape = PyTuple_GET_ITEM(expected, 1);
    if (f->text_length &&
        (f->text_length != PyBytes_GET_SIZE(text) || memcmp(field_text(f), PyBytes_AS_STRING(text), f->text_length)))
        return false;
    if (shape == Py_None)
        return true;
    if ((size_t)PyBytes_GET_SIZE(shape) != f->rank * sizeof(i64))
        return false;
    const i64 *dims = (const i64 *)PyBytes_AS_STRING(shape);
    for (unsigned axis = 0; axis < f->rank; axis++)
        if (dims[axis] >= 0 && dims[axis] != f->dims[axis])
            return false;
    return true;
}

/* An element that this reader could not return stays where it is. */
static bool accept_record(const Segment *s, const Take *tk) {
    const Reader *reader = tk->reader;
    const Record *r = tk->record;
    if (r->flags & RECORD_ML_DTYPES && !reader->handle->knows_ml_dtypes)
        return false;
    if (reader->expected == Py_None)
        return true;
    if (r->fields != PyTuple_GET_SIZE(reader->expected))
        return false;
    Field *f;
    FOR_FIELDS(s, f, r)
        if (!field_is(f, PyTuple_GET_ITEM(reader->expected, f->index)))
            return false;
    return true;
}

/* Views may fill about half of what is left, so a reader that keeps them all starves no writer. */
static bool memory_is_short(Handle *self, u64 size) {
    const Header *h = self->s.h;
    u64 used = h->used, warm = h->warm, staged = h->nbytes, held = used > staged ? used - staged : 0;
    if (used + warm != self->free_bytes_at) {
        self->free_bytes = MIN(os_free_bytes(&self->s), self->s.range - MIN(used + warm, self->s.range));
        self->free_bytes_at = used + warm;
    }
    return self->free_bytes + warm < 4 * size + held + MIN(h->identity.memory_limit, held * 8);
}

static Py_ssize_t rank_in_mask(const u64 *mask, u64 index) {
    Py_ssize_t before = index % 64 ? __builtin_popcountll(mask[index / 64] << (64 - index % 64)) : 0;
    for (u64 word = 0; word < index / 64; word++)
        before += __builtin_popcountll(mask[word]);
    return before;
}

static PyObject *field_out(Handle *self, Take *tk, Hold **hold, const Record *r, const Field *f, Copying copying) {
    if (!tk->hold || f->variable || copying == COPY_ALWAYS || (copying == COPY_SMALL && f->nbytes < VIEW_BYTES))
        return field_copy(self, r, f);
    if (!*hold && (*hold = hold_new(self))) {
        (*hold)->ticket = tk->hold;
        (*hold)->record = tk->record;
    }
    return *hold ? field_view(*hold, r, f) : NULL;
}

/* Hands the reader's ticket on to the views, or lets go of it. */
static PyObject *arrays_of(Handle *self, Take *tk, Py_ssize_t count, Copying copying) {
    const Segment *s = &self->s;
    if (tk->peeked || tk->refused || tk->want.flags & WANT_PEEK ||
        (tk->hold && copying == COPY_SMALL && memory_is_short(self, block_size(tk->record))))
        copying = COPY_ALWAYS;
    Hold *hold = NULL;
    PyObject *arrays = PyTuple_New(count);
    Field *f;
    FOR_PARTS(s, part, tk->record)
        FOR_FIELDS(s, f, part) {
            if (!arrays || (is_map(s) && !mask_has(tk->mask, f->index)))
                continue;
            PyObject *array = field_out(self, tk, &hold, part, f, copying);
            /* The element is already ours, and a view is better than losing it. */
            if (!array && tk->hold && tk->hold->kind == TICKET_VIEW && !f->variable &&
                PyErr_ExceptionMatches(PyExc_MemoryError)) {
                PyErr_Clear();
                array = field_out(self, tk, &hold, part, f, COPY_NEVER);
            }
            if (array)
                PyTuple_SET_ITEM(arrays, is_map(s) ? rank_in_mask(tk->mask, f->index) : f->index, array);
            else
                Py_CLEAR(arrays);
        }
    if (tk->hold && !hold)
        let_go(self, tk->hold);
    Py_XDECREF(hold);
    return arrays;
}

static bool copying_read(Handle *self, PyObject *copy, Copying *copying) {
    *copying = copy == Py_None ? COPY_SMALL : copy == Py_True ? COPY_ALWAYS : COPY_NEVER;
    if (copy == Py_None || PyBool_Check(copy))
        return true;
    PyObject *checked = PyObject_CallMethod(self->rules, "copy", "(O)", copy);
    *copying = checked == Py_True ? COPY_ALWAYS : COPY_NEVER;
    Py_XDECREF(checked);
    return checked != NULL;
}

static void forget_miss(Segment *s, i64 key) {
    Peer *peer = peer_of(s, s->me);
    if (peer->has_missed && peer->missed_key == key)
        peer->has_missed = 0;
}

/* (copy, timeout[, key or position, indices, peek, expected]). A map's get gives (key, values). */
METHOD(handle_get) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Segment *s = &self->s;
    PyObject *key = count > 2 ? args[2] : Py_None, *indices = count > 2 ? args[3] : Py_None;
    bool peek = count > 2 && args[4] == Py_True;
    Reader reader = {self, count > 2 ? args[5] : Py_None};
    _Alignas(LINE) char buffer[SMALL_RECORD];
    u64 mask[MASK_WORDS];
    Copying copying;
    Take tk = {.want = {key == Py_None && !peek ? TICKET_READER : TICKET_WATCHER, peek ? WANT_PEEK : 0, 1},
               .mask = mask,
               .accept = accept_record,
               .reader = &reader};
    if (!copying_read(self, args[0], &copying) ||
        (tk.want.kind == TICKET_WATCHER && !key_read(self, key, &tk.want.key)))
        return call_end(self, w, ST_RAISED, NULL);
    tk.buffer = copying == COPY_NEVER ? NULL : buffer;
    mask_read(self, indices, mask);
    w->want = tk.want;
    for (;;) {
        Status status = call_drive(self, w, take, &tk);
        if (status)
            return call_end(self, w, status, NULL);
        i64 found = tk.record->key;
        bool single = self->components ? self->structure == AS_ARRAY : tk.record->flags & RECORD_SINGLE;
        bool needs_ml_dtypes = tk.record->flags & RECORD_ML_DTYPES;
        Py_ssize_t wanted = indices != Py_None ? PyTuple_GET_SIZE(indices)
                            : is_map(s)        ? self->component_count
                                               : (Py_ssize_t)tk.record->fields;
        PyObject *result = arrays_of(self, &tk, wanted, copying);
        if (result && tk.refused) {
            self->knows_ml_dtypes |= needs_ml_dtypes;
            Py_SETREF(result, PyObject_CallMethod(self->rules, "compare", "OO", result, reader.expected));
            if (result) {
                Py_DECREF(result);
                continue;
            }
        }
        if (indices == Py_None && reader.expected == Py_None)
            result = structured(self, result, single);
        if (result && is_map(s) && !peek) {
            forget_miss(s, found);
            result = Py_BuildValue("LN", (long long)found, result);
        }
        return call_end(self, w, ST_OK, result);
    }
}
