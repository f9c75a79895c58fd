/* Batch dequeue: one step takes the records, and one pass pads them into the batch. A large batch is
 * allocated before that step, and records that cannot be returned are put back. */
#include "binding.h"

#define ALLOCATE_FIRST_BYTES (1 * MIB)

typedef struct {
    i64 dims[1 + RANK_LIMIT]; /* the count, then the largest of each axis */
    PyArrayObject *array, *shapes;
} Output;
typedef struct {
    Handle *handle;
    const Wait *wait;
    Output *outputs;
    bool with_shapes;
    u64 nbytes;
} Batch;

static u64 saturating_product(u64 product, const i64 *dims, int rank) {
    for (int axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(product, (u64)dims[axis], &product))
            product = FOREVER;
    return MIN(product, FOREVER / COMPONENT_LIMIT);
}

static bool is_allocated(const Output *out, int rank) {
    return out->array && !memcmp(PyArray_DIMS(out->array), out->dims, (size_t)(1 + rank) * sizeof(i64));
}

/* Finds the shape of the batch. It accepts a large one only if its arrays have been allocated. */
static bool measure(const Segment *s, const Read *read) {
    Batch *batch = read->reader;
    const Handle *self = batch->handle;
    for (Py_ssize_t i = 0; i < self->component_count; i++) {
        batch->outputs[i].dims[0] = (i64)read->selection.count;
        for (int axis = 0; axis < self->components[i].rank; axis++)
            batch->outputs[i].dims[1 + axis] = MAX(self->components[i].dims[axis], 0);
    }
    for (u64 row = 0; row < read->selection.count; row++)
        __builtin_prefetch(ring_at(s, row) + 1);
    Field *f;
    for (u64 row = 0; row < read->selection.count; row++)
        FOR_FIELDS(s, f, ring_at(s, row))
            for (unsigned axis = 0; axis < f->rank; axis++)
                batch->outputs[f->index].dims[1 + axis] = MAX(batch->outputs[f->index].dims[1 + axis], f->dims[axis]);
    bool allocated = true;
    batch->nbytes = 0;
    for (Py_ssize_t i = 0; i < self->component_count; i++) {
        const Component *c = &self->components[i];
        batch->nbytes += saturating_product((u64)PyDataType_ELSIZE(c->dtype), batch->outputs[i].dims, 1 + c->rank);
        allocated &= is_allocated(&batch->outputs[i], c->rank);
    }
    return allocated || batch->nbytes < ALLOCATE_FIRST_BYTES;
}

static bool allocate(Batch *batch) {
    for (Py_ssize_t i = 0; i < batch->handle->component_count; i++) {
        const Component *c = &batch->handle->components[i];
        Output *out = &batch->outputs[i];
        if (is_allocated(out, c->rank))
            continue;
        Py_CLEAR(out->array);
        Py_CLEAR(out->shapes);
        Py_INCREF(c->dtype);
        out->array =
            (PyArrayObject *)PyArray_NewFromDescr(&PyArray_Type, c->dtype, 1 + c->rank, out->dims, NULL, NULL, 0, NULL);
        if (out->array && batch->with_shapes)
            out->shapes = (PyArrayObject *)PyArray_SimpleNew(2, ((npy_intp[]){out->dims[0], c->rank}), NPY_INT64);
        if (!PyErr_Occurred())
            continue;
        if (PyErr_ExceptionMatches(PyExc_ValueError)) {
            PyErr_Clear();
            raise_status(batch->handle, ST_NO_SHAPE, batch->wait);
        }
        return false;
    }
    return true;
}

/* Ask after Python may have run, before touching the records again. */
static bool is_still_ours(const Batch *batch) {
    return batch->wait->owner == batch->handle->s.me || raise_status(batch->handle, ST_FORKED, NULL);
}

#define FOR_ROWS(s, r, row, first) for (Record *r = first; r; r = follow(s, r->next_in_batch), row++)

static void pad_rows(const Batch *batch, Record *first) {
    const Segment *s = &batch->handle->s;
    npy_intp row = 0;
    Field *f;
    FOR_ROWS(s, r, row, first)
        FOR_FIELDS(s, f, r) {
            const Component *c = &batch->handle->components[f->index];
            const Output *out = &batch->outputs[f->index];
            if (out->shapes)
                memcpy(PyArray_GETPTR1(out->shapes, row), f->dims, f->rank * sizeof(i64));
            if (!f->variable && PyArray_SIZE(out->array))
                copy_padded(PyArray_GETPTR1(out->array, row), out->dims + 1, field_payload(r, f), f->dims, f->rank,
                            (u64)PyDataType_ELSIZE(c->dtype), c->padding);
        }
}

static bool pad_strings(const Batch *batch, Record *first) {
    Handle *self = batch->handle;
    Py_ssize_t row = 0;
    Field *f;
    FOR_ROWS(&self->s, r, row, first)
        FOR_FIELDS(&self->s, f, r) {
            if (!f->variable)
                continue;
            int index = f->index; /* before Python runs */
            PyObject *done = PyObject_CallMethod(self->callbacks, "pad_strings", "OniN", batch->outputs[index].array,
                                                 row, index, field_copy(self, r, f));
            if (!done)
                return false;
            Py_DECREF(done);
            if (!is_still_ours(batch))
                return false;
        }
    return true;
}

static bool fill_batch(Batch *batch, Record *first) {
    if (!allocate(batch) || (first && !is_still_ours(batch)))
        return false;
    PyThreadState *thread = batch->nbytes >= 4 * RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    pad_rows(batch, first);
    if (thread)
        PyEval_RestoreThread(thread);
    return pad_strings(batch, first);
}

static PyObject *gather(const Batch *batch, bool shapes) {
    const Handle *self = batch->handle;
    PyObject *arrays = PyTuple_New(self->component_count);
    for (Py_ssize_t i = 0; arrays && i < self->component_count; i++)
        PyTuple_SET_ITEM(arrays, i, Py_NewRef(shapes ? batch->outputs[i].shapes : batch->outputs[i].array));
    return structured(self, arrays, self->structure == AS_ARRAY);
}

/* Takes over the batch. If that is NULL or this fails, the records are put back. */
static PyObject *conclude(Handle *self, const Wait *w, Read *read, PyObject *result, PyObject *const *terms) {
    bool outlasts_call = result && (terms || self->receipts);
    Hold *hold = outlasts_call && w->owner == self->s.me ? hold_new(self, &ViewType) : NULL;
    if (outlasts_call && !hold) {
        Py_CLEAR(result);
        if (!PyErr_Occurred())
            raise_status(self, ST_FORKED, NULL);
    }
    if (hold) {
        hold->ticket = read->hold;
        if (terms)
            result = lease_open(hold, read, result, terms);
        else if (!receipt_keep(hold, read))
            Py_CLEAR(result);
    }
    if (!result && !terms) /* a lease puts them back when its ticket is released */
        call_undo_read(self, w, read, NULL);
    if (!hold && w->owner == self->s.me)
        let_go(self, read->hold);
    Py_XDECREF(hold);
    return result;
}

/* `args` is (n, patience, up_to, max_wait, with_shapes). The caller has checked them, and that every rank is known. */
static PyObject *read_rows(Handle *self, PyObject *const *args, PyObject *const *terms) {
    Wait own, *w = call_begin_read(self, &own, args[1]);
    if (!w)
        return NULL;
    Batch batch = {self, w, PyMem_Calloc((size_t)self->component_count, sizeof(Output)), args[4] == Py_True, 0};
    if (!batch.outputs)
        return call_end(self, w, ST_RAISED, PyErr_NoMemory());
    Read read = {
        .want = {.kind = TICKET_READER,
                 .flags = WANT_BATCH | (args[2] == Py_True ? WANT_UP_TO : 0),
                 .elements = PyLong_AsUnsignedLongLong(args[0])},
        .accept = measure,
        .reader = &batch,
        .is_lease = terms};
    read.want.flags |= terms ? WANT_LEASE : 0;
    if (args[3] != Py_None) {
        read.want.flags |= WANT_ANY;
        read.max_wait = nanoseconds(PyFloat_AS_DOUBLE(args[3]));
    }
    w->want = read.want;
    Status status = usable(self);
    if (!read.want.elements)
        measure(&self->s, &read);
    else
        do
            status = call_drive(self, w, read_batch, &read);
        while (status == ST_REFUSED && allocate(&batch));
    if (status == ST_END)
        segment_mark(&self->s, MARK_READ | MARK_END_TOLD);
    PyObject *result = NULL;
    if (!status && fill_batch(&batch, read.record))
        result = gather(&batch, false);
    if (result && batch.with_shapes)
        result = Py_BuildValue("NN", result, gather(&batch, true));
    if (read.hold)
        result = conclude(self, w, &read, result, terms);
    for (Py_ssize_t i = 0; i < self->component_count; i++) {
        Py_XDECREF(batch.outputs[i].array);
        Py_XDECREF(batch.outputs[i].shapes);
    }
    PyMem_Free(batch.outputs);
    return call_end(self, w, status == ST_REFUSED ? ST_RAISED : status, result);
}

METHOD(get_batch) { return read_rows(self, args, NULL); }

/* (as get_batch, the terms) */
METHOD(lease_batch) { return require_format_2(self, "lease_up_to()") ? read_rows(self, args, args + 5) : NULL; }

static bool fits_in_row(PyArrayObject *row, PyArrayObject *batch) {
    bool fits = PyArray_NDIM(row) == PyArray_NDIM(batch) - 1;
    for (int axis = 0; fits && axis < PyArray_NDIM(row); axis++)
        fits = PyArray_DIM(row, axis) <= PyArray_DIM(batch, axis + 1);
    return fits;
}

/* (batch, rows, padding): the same padding, for rows that are arrays and not records. */
PyObject *pad_rows_into(PyObject *module, PyObject *args) {
    PyArrayObject *batch;
    PyObject *rows;
    const char *padding;
    Py_ssize_t item_size;
    if (!PyArg_ParseTuple(args, "O!O!y#", &PyArray_Type, &batch, &PyTuple_Type, &rows, &padding, &item_size))
        return NULL;
    if (!PyArray_ISCARRAY(batch) || PyDataType_REFCHK(PyArray_DESCR(batch)) || PyArray_ITEMSIZE(batch) != item_size ||
        !PyArray_NDIM(batch) || PyArray_DIM(batch, 0) != PyTuple_GET_SIZE(rows))
        return PyErr_Format(PyExc_ValueError, "the batch does not match its rows or its padding");
    for (Py_ssize_t i = 0; PyArray_SIZE(batch) && i < PyTuple_GET_SIZE(rows); i++) {
        PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(batch));
        PyArrayObject *row =
            (PyArrayObject *)PyArray_FromAny(PyTuple_GET_ITEM(rows, i), dtype, 0, 0, NPY_ARRAY_C_CONTIGUOUS, NULL);
        bool fits = row && fits_in_row(row, batch);
        if (fits)
            copy_padded(PyArray_GETPTR1(batch, i), PyArray_DIMS(batch) + 1, PyArray_DATA(row), PyArray_DIMS(row),
                        (unsigned)PyArray_NDIM(row), (u64)item_size, padding);
        Py_XDECREF(row);
        if (!fits)
            return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "row %zd does not fit in its batch", i);
    }
    Py_RETURN_NONE;
}
