/* The ways to put: lay an element out as a record, and write it in. */
#include "binding.h"

#define SIZE_LIMIT ((u64)1 << 60) /* sizes stop growing here, since an array with zero strides can have any size */

static u64 text_length(const Source *source) { return source->text ? (u64)PyBytes_GET_SIZE(source->text) : 0; }

/* Places each payload, on a cache line of its own if it `is_viewed`. Returns whether the whole record can be written
 * under the lock. */
static inline bool lay_out(Element *e, Insert *in, bool is_viewed) {
    bool plain = true;
    u64 size = sizeof(Record) + mask_words(&e->handle->s) * sizeof(u64);
    for (Source *source = e->sources; source < e->sources + e->count; source++)
        size += field_size((u64)source->rank, text_length(source));
    size = round_up(size, LINE);
    in->arrival.cost = 0;
    for (Source *source = e->sources; source < e->sources + e->count; source++) {
        u64 strings = source->variable ? (u64)PyArray_MultiplyList(source->dims, source->rank) : 0;
        source->offset = payload_start(size, is_viewed ? LINE : source->nbytes);
        size = MIN(source->offset + MIN(source->nbytes, SIZE_LIMIT), SIZE_LIMIT);
        in->arrival.cost =
            MIN(in->arrival.cost + MIN(source->nbytes, SIZE_LIMIT) + STRING_SURCHARGE * strings, SIZE_LIMIT);
        plain &= source->data != NULL;
    }
    in->size = round_up(size, LINE);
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

Status write_large(Record *r, const Element *e) {
    for (const Source *source = e->sources; source < e->sources + e->count; source++) {
        PyObject *base = tensor_behind(source->owner);
        if (base && !tensor_is_in_place(base))
            return ST_RAISED;
    }
    PyThreadState *thread = block_size(r) >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    write_payloads(r, e);
    if (thread)
        PyEval_RestoreThread(thread);
    for (const Source *source = e->sources; source < e->sources + e->count; source++)
        if (!source->data && !convert_into(r, source))
            return ST_RAISED;
    return ST_OK;
}

static bool allocate_pages(Handle *self, Record *r) {
    Segment *s = &self->s;
    purge(self, FOREVER);
    PyThreadState *thread = PyEval_SaveThread();
    bool allocated = os_allocate(s, OFFSET(s, r), block_size(r));
    if (allocated)
        os_populate(s, OFFSET(s, r), block_size(r));
    PyEval_RestoreThread(thread);
    return allocated;
}

static bool allocate_pages_or_reclaim(Handle *self, Record *r) {
    if (allocate_pages(self, r))
        return true;
    reclaim(self);
    return allocate_pages(self, r);
}

/* On success `in->reservation` holds a record that has all its pages and its fields. */
static Status reserve_record(Handle *self, Wait *w, Element *e, Insert *in) {
    Status status = call_drive(self, w, insert_reserve, in);
    if (status)
        return status;
    Record *r = AT(&self->s, in->reservation->record);
    if (r->size & BLOCK_COLD && !allocate_pages_or_reclaim(self, r)) {
        let_go(self, in->reservation);
        purge(self, FOREVER);
        self->s.detail = in->size;
        return ST_NO_SPACE;
    }
    write_fields(r, e);
    return ST_OK;
}

Status publish_own(Segment *s, Call *call, void *insert) {
    const Ticket *t = ((Insert *)insert)->reservation;
    /* Another thread may have aborted or published it while this one waited for the lock. */
    return t->kind == TICKET_RESERVATION ? insert_publish(s, call, insert) : ST_OK;
}

/* Fails for an element that no amount of waiting would make room for. */
static Status prepare_to_wait(Handle *self, Wait *w, const Insert *in) {
    Segment *s = &self->s;
    w->want = (Want){TICKET_WRITER, .elements = 1, .next_bytes = in->arrival.cost, .key_or_position = in->arrival.key};
    u64 limit = s->h->identity.memory_limit;
    if (limit && in->arrival.cost > limit) {
        s->detail = in->arrival.cost;
        return ST_TOO_LARGE;
    }
    s->detail = in->size;
    return in->size > s->range ? ST_NO_RANGE : ST_OK;
}

Status reserve_element(Handle *self, Wait *w, Element *e, Insert *in) {
    lay_out(e, in, true);
    Status status = prepare_to_wait(self, w, in);
    return status ? status : reserve_record(self, w, e, in);
}

/* NumPy may run Python as it converts. A View keeps the record for a child that is forked from there. */
static Status write_reserved(Handle *self, Wait *w, const Element *e) {
    Hold *view = hold_view(self, w->written);
    if (!view)
        return ST_RAISED;
    Status status = write_large(view->record, e);
    if (w->owner == self->s.me)
        view->ticket = NULL;
    Py_DECREF(view);
    return status;
}

static Status insert_row(Handle *self, Wait *w, Element *e, i64 key, bool replaces, u64 rows_left) {
    Insert in = {
        .arrival = {key, e->mask, .replaces = replaces}, .elements_left = rows_left, .fill = write_small, .source = e};
    bool small = lay_out(e, &in, false);
    Status status = prepare_to_wait(self, w, &in);
    if (status)
        return status;
    if (small && !w->written)
        return call_on_fast_path(self, w, fast_path_put, &in) ? ST_OK : call_drive(self, w, insert_small, &in);
    if (!w->written) { /* otherwise an earlier attempt of this asyncio call has done the copy */
        if ((status = reserve_record(self, w, e, &in)))
            return status;
        w->written = in.reservation;
        w->is_bound = true;
        if ((status = write_reserved(self, w, e)))
            return status;
    }
    in.reservation = w->written;
    if ((status = call_drive(self, w, publish_own, &in)))
        return status;
    w->written = NULL;
    w->is_bound = false;
    return ST_OK;
}

/* `key` is NULL for a ring. */
static PyObject *put_one(Handle *self, PyObject *key, PyObject *values, PyObject *indices, bool replaces,
                         PyObject *patience) {
    Wait own, *w = call_begin(self, &own, patience);
    if (!w)
        return NULL;
    i64 checked_key = 0;
    Element e;
    if ((key && !key_read(self, key, &checked_key)) || !element_read(&e, self, values, indices, false))
        return call_end(self, w, ST_RAISED, NULL);
    bool lacks_some = replaces && self->component_count && e.count < self->component_count;
    Status status = lacks_some ? ST_PARTIAL : insert_row(self, w, &e, checked_key, replaces, 1);
    element_clear(&e);
    return call_end(self, w, status, status ? NULL : Py_NewRef(Py_None));
}

/* (values, patience) */
METHOD(put) { return put_one(self, NULL, args[0], Py_None, false, args[1]); }

/* (key, values, indices, patience) */
METHOD(put_key) { return put_one(self, args[0], args[1], args[2], false, args[3]); }

/* (key, values, indices, patience) */
METHOD(replace_key) { return put_one(self, args[0], args[1], args[2], true, args[3]); }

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
        status = PyErr_CheckSignals() ? ST_RAISED : insert_row(self, w, &e, 0, false, e.rows - w->rows_done);
        w->rows_done += !status;
    }
    element_clear(&e);
    return status;
}

/* (values, patience) */
METHOD(put_many) {
    Wait own, *w = call_begin(self, &own, args[1]);
    Status status = w ? insert_rows(self, w, args[0]) : ST_RAISED;
    if (w)
        call_end(self, w, status, NULL);
    if (!status)
        Py_RETURN_NONE;
    tell_rows_done(w ? w->rows_done : 0);
    return NULL;
}
