/* Batch dequeue: one step takes the records, and one pass pads them into the batch. A large batch is
 * allocated before that step, so running out of memory loses nothing. */
#include "binding.h"

#define ALLOCATE_FIRST_BYTES (1 * MIB)

typedef struct {
    i64 dims[1 + RANK_LIMIT]; /* the count, then the largest of each axis */
    PyArrayObject *array, *shapes;
} Output;
typedef struct {
    Handle *handle;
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

static bool measure(const Segment *s, const Take *tk) {
    Batch *batch = tk->reader;
    const Handle *self = batch->handle;
    for (Py_ssize_t i = 0; i < self->component_count; i++) {
        batch->outputs[i].dims[0] = (i64)tk->count;
        for (int axis = 0; axis < self->components[i].rank; axis++)
            batch->outputs[i].dims[1 + axis] = MAX(self->components[i].dims[axis], 0);
    }
    for (u64 row = 0; row < tk->count; row++)
        __builtin_prefetch(ring_at(s, row) + 1);
    Field *f;
    for (u64 row = 0; row < tk->count; row++)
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
        if (PyErr_Occurred())
            return false;
    }
    return true;
}

#define FOR_ROWS(s, r, row, first) for (Record *r = first; r; r = follow(s, r->batch), row++)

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
            PyObject *done = PyObject_CallMethod(self->rules, "pad_strings", "OniN", batch->outputs[f->index].array,
                                                 row, (int)f->index, field_copy(self, r, f));
            if (!done)
                return false;
            Py_DECREF(done);
        }
    return true;
}

static bool fill_batch(Batch *batch, Record *first) {
    if (!allocate(batch))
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

/* (n, timeout, up_to, with_shapes). The caller has checked n, and that every rank is known. */
METHOD(handle_get_batch) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Batch batch = {self, PyMem_Calloc((size_t)self->component_count, sizeof(Output)), args[3] == Py_True, 0};
    if (!batch.outputs)
        return call_end(self, w, ST_RAISED, PyErr_NoMemory());
    Take tk = {
        .want = {TICKET_READER, WANT_BATCH | (args[2] == Py_True ? WANT_UP_TO : 0), PyLong_AsUnsignedLongLong(args[0])},
        .accept = measure,
        .reader = &batch};
    w->want = tk.want;
    Status status = usable(self);
    if (!tk.want.slots)
        measure(&self->s, &tk);
    else
        while ((status = call_drive(self, w, take, &tk)) == ST_REFUSED && allocate(&batch)) {
        }
    PyObject *result = NULL;
    if (!status && fill_batch(&batch, tk.record))
        result = batch.with_shapes ? Py_BuildValue("NN", gather(&batch, false), gather(&batch, true))
                                   : gather(&batch, false);
    if (!status && tk.hold)
        let_go(self, tk.hold);
    for (Py_ssize_t i = 0; i < self->component_count; i++) {
        Py_XDECREF(batch.outputs[i].array);
        Py_XDECREF(batch.outputs[i].shapes);
    }
    PyMem_Free(batch.outputs);
    return call_end(self, w, status == ST_REFUSED ? ST_RAISED : status, result);
}
