/* put, put_many and reserve: lay an element out as a record, and write it in. */
#include "binding.h"

#define SIZE_LIMIT ((u64)1 << 60) /* broadcast arrays can claim any size */

static u64 text_length(const Source *source) { return source->text ? (u64)PyBytes_GET_SIZE(source->text) : 0; }

/* Places each payload. Returns whether the whole record can be written under the lock. */
static bool lay_out(Element *e, Insert *in) {
    bool plain = true;
    u64 size = sizeof(Record) + mask_words(&e->handle->s) * sizeof(u64);
    for (Source *source = e->sources; source < e->sources + e->count; source++)
        size += field_size((u64)source->rank, text_length(source));
    size = round_up(size, LINE);
    in->cost = 0;
    for (Source *source = e->sources; source < e->sources + e->count; source++) {
        u64 strings = source->variable ? (u64)PyArray_MultiplyList(source->dims, source->rank) : 0;
        source->offset = size;
        size = MIN(size + round_up(MIN(source->nbytes, SIZE_LIMIT), LINE), SIZE_LIMIT);
        in->cost = MIN(in->cost + MIN(source->nbytes, SIZE_LIMIT) + STRING_SURCHARGE * strings, SIZE_LIMIT);
        plain &= source->data != NULL;
    }
    in->size = size;
    return plain && size <= SMALL_RECORD;
}

static void write_fields(Record *r, const Element *e) {
    r->fields = (uint32_t)e->count;
    r->flags = e->flags;
    Field *f = field_first(&e->handle->s, r);
    for (const Source *source = e->sources; source < e->sources + e->count; source++, f = field_next(f)) {
        *f = (Field){source->index,  (uint8_t)source->rank, source->variable, (uint32_t)text_length(source),
                     source->offset, source->nbytes};
        for (int axis = 0; axis < source->rank; axis++)
            f->dims[axis] = source->dims[axis];
        if (source->text)
            memcpy(field_text(f), PyBytes_AS_STRING(source->text), f->text_length);
    }
}

static void write_payloads(Record *r, const Element *e) {
    for (const Source *source = e->sources; source < e->sources + e->count; source++)
        if (source->data)
            copy_payload((char *)r + source->offset, source->data, source->nbytes);
}

static void write_small(Record *r, void *element) {
    write_fields(r, element);
    write_payloads(r, element);
}

/* Strided, byte-swapped or narrower input is converted on its way in, with no copy in between. */
static bool convert_into(Record *r, const Source *source) {
    Py_INCREF(source->dtype);
    PyObject *target = PyArray_NewFromDescr(&PyArray_Type, source->dtype, source->rank, source->dims, NULL,
                                            (char *)r + source->offset, NPY_ARRAY_CARRAY, NULL);
    bool done = target && PyArray_CopyInto((PyArrayObject *)target, (PyArrayObject *)source->owner) == 0;
    Py_XDECREF(target);
    return done;
}

static Status write_large(Record *r, const Element *e) {
    PyThreadState *thread = block_size(r) >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    write_payloads(r, e);
    if (thread)
        PyEval_RestoreThread(thread);
    for (const Source *source = e->sources; source < e->sources + e->count; source++)
        if (!source->data && !convert_into(r, source))
            return ST_RAISED;
    return ST_OK;
}

static bool commit_pages(Handle *self, Record *r) {
    Segment *s = &self->s;
    purge(self, FOREVER);
    PyThreadState *thread = PyEval_SaveThread();
    bool committed = os_commit(s, OFFSET(s, r), block_size(r));
    if (committed)
        os_populate(s, OFFSET(s, r), block_size(r));
    PyEval_RestoreThread(thread);
    return committed;
}

/* On success `in->reservation` names a block whose every page exists. */
static Status reserve_block(Handle *self, Wait *w, Element *e, Insert *in) {
    Status status = call_drive(self, w, insert_reserve, in);
    if (status)
        return status;
    Record *r = AT(&self->s, in->reservation->block);
    if (r->size & BLOCK_COLD && !commit_pages(self, r) && (reclaim(self), !commit_pages(self, r))) {
        let_go(self, in->reservation);
        purge(self, FOREVER);
        self->s.detail = in->size;
        return ST_NO_SPACE;
    }
    write_fields(r, e);
    return ST_OK;
}

static Status commit_own(Segment *s, Call *call, void *insert) {
    const Ticket *t = ((Insert *)insert)->reservation;
    if (t->owner != s->me)
        return ST_DETACHED;
    /* Another thread may have aborted or committed it while this one waited for the lock. */
    return t->kind == TICKET_RESERVATION ? insert_commit(s, call, insert) : ST_OK;
}

static Status refuse_hopeless(Handle *self, Wait *w, const Insert *in) {
    Segment *s = &self->s;
    w->want = (Want){TICKET_WRITER, .slots = 1, .next_bytes = in->cost, .key = in->key};
    u64 limit = s->h->identity.memory_limit;
    if (limit && in->cost > limit) {
        s->detail = in->cost;
        return ST_TOO_LARGE;
    }
    s->detail = in->size;
    return in->size > s->range ? ST_NO_RANGE : ST_OK;
}

static Status insert_row(Handle *self, Wait *w, Element *e, i64 key, u64 rows_left) {
    Insert in = {.rows_left = rows_left, .key = key, .mask = e->mask, .fill = write_small, .source = e};
    bool small = lay_out(e, &in);
    Status status = refuse_hopeless(self, w, &in);
    if (status || (small && !w->written))
        return status ? status : call_drive(self, w, insert_small, &in);
    if (!(in.reservation = w->written)) {
        if ((status = reserve_block(self, w, e, &in)))
            return status;
        status = write_large(AT(&self->s, (w->written = in.reservation)->block), e);
    }
    if (!status && !(status = call_drive(self, w, commit_own, &in)))
        w->written = NULL;
    return status;
}

/* (values, timeout), or for a map (values, timeout, key, indices) */
METHOD(handle_put) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    i64 key = 0;
    Element e;
    if ((count > 2 && !key_read(self, args[2], &key)) ||
        !element_read(&e, self, args[0], count > 2 ? args[3] : Py_None, false))
        return call_end(self, w, ST_RAISED, NULL);
    Status status = insert_row(self, w, &e, key, 1);
    element_clear(&e);
    return call_end(self, w, status, status ? NULL : Py_NewRef(Py_None));
}

static void tell_rows_done(u64 rows) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *number = PyLong_FromUnsignedLongLong(rows);
    if (!number || PyObject_SetAttrString(error, "enqueued", number))
        PyErr_Clear();
    Py_XDECREF(number);
    PyErr_Restore(type, error, traceback);
}

static Status insert_rows(Handle *self, Wait *w, PyObject *values) {
    Element e;
    if (!element_read(&e, self, values, Py_None, true))
        return ST_RAISED;
    Status status = ST_OK;
    while (!status && w->rows_done < e.rows) {
        element_select_row(&e, w->rows_done);
        status = PyErr_CheckSignals() ? ST_RAISED : insert_row(self, w, &e, 0, e.rows - w->rows_done);
        w->rows_done += !status;
    }
    element_clear(&e);
    return status;
}

/* (values, timeout) */
METHOD(handle_put_many) {
    Wait own, *w = call_begin(self, &own, args[1]);
    Status status = w ? insert_rows(self, w, args[0]) : ST_RAISED;
    if (w)
        call_end(self, w, status, NULL);
    if (!status)
        Py_RETURN_NONE;
    tell_rows_done(w ? w->rows_done : 0);
    return NULL;
}

static PyObject *reserved_arrays(Hold *hold) {
    PyObject *arrays = PyTuple_New(hold->record->fields);
    Field *f;
    FOR_FIELDS(&hold->handle->s, f, hold->record) {
        PyObject *array = arrays ? field_view(hold, hold->record, f) : NULL;
        if (array)
            PyTuple_SET_ITEM(arrays, f->index, array);
        else
            Py_CLEAR(arrays);
    }
    return arrays;
}

/* (parts, timeout, key) -> (hold, arrays) */
METHOD(handle_reserve) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Element e;
    Insert in = {.rows_left = 1, .mask = e.mask};
    Hold *hold = hold_new(self);
    Status status = ST_RAISED;
    if (hold && key_read(self, args[2], &in.key) && element_adopt(&e, self, args[0])) {
        lay_out(&e, &in);
        if (!(status = refuse_hopeless(self, w, &in)))
            status = reserve_block(self, w, &e, &in);
        element_clear(&e);
    }
    PyObject *result = NULL;
    if (!status) {
        hold->ticket = in.reservation;
        hold->record = AT(&self->s, in.reservation->block);
        hold->reserving = true;
        result = Py_BuildValue("ON", hold, reserved_arrays(hold));
    }
    Py_XDECREF(hold);
    return call_end(self, w, status, result);
}

/* Does nothing once it is committed or aborted, or in a forked child. */
PyObject *hold_commit(Hold *hold, PyObject *timeout) {
    if (!hold->reserving)
        Py_RETURN_NONE;
    u64 mask[MASK_WORDS];
    mask_read(hold->handle, Py_None, mask);
    Insert in = {.cost = hold->record->cost,
                 .key = hold->record->key,
                 .mask = mask,
                 .reservation = hold->ticket,
                 .keep_view = true};
    PyObject *result = call_simply(hold->handle, timeout, commit_own, &in);
    if (result)
        hold->reserving = hold->writable = false;
    return result;
}
