/* The ways to read one element. Each says what it wants and how the result is shaped, and `read_one` does the rest. */
#include "binding.h"

typedef struct {
    Operation *operation; /* read_take, read_peek or read_subscribed */
    TicketKind waits_as;  /* TICKET_READER for whichever element is next, or TICKET_WATCHER for a chosen one */
    PyObject *chosen;     /* a watcher's key or position */
    PyObject *copy;       /* the caller's argument */
    PyObject *indices;    /* a tuple of the components to read, or None for all */
    PyObject *expected;   /* None, or for each component (dtype text, packed dimensions or None) */
    bool as_tuple;        /* it returns a tuple of arrays, as it does with `indices`, and not the element's structure */
    bool with_key;        /* it returns (key, that) */
    PyObject *const *terms; /* of a lease, as lease_open takes them; otherwise NULL */
    Hold *subscription;     /* for read_subscribed */

    Handle *handle;
    Wait *wait;
    bool is_latest; /* its subscription is to the latest */
} Request;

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

/* An element is removed only once we know that we can return it. */
static bool accept_record(const Segment *s, const Read *read) {
    const Request *request = read->reader;
    const Record *r = read->selection.first;
    if (r->flags & RECORD_ML_DTYPES && !request->handle->knows_ml_dtypes)
        return false;
    if (request->expected == Py_None)
        return true;
    if (r->fields != PyTuple_GET_SIZE(request->expected))
        return false;
    Field *f;
    FOR_FIELDS(s, f, r)
        if (!field_is(f, PyTuple_GET_ITEM(request->expected, f->index)))
            return false;
    return true;
}

/* Takes over the copy of an element that was refused. Python raises the mismatch, if there is one. If not, it was
 * refused only for its ml_dtypes, which we have now decoded, and the read can be tried again. */
static bool explain_refusal(Handle *self, const Request *request, PyObject *arrays, uint32_t record_flags) {
    self->knows_ml_dtypes |= (record_flags & RECORD_ML_DTYPES) != 0;
    PyObject *matched = PyObject_CallMethod(self->callbacks, "compare", "NO", arrays, request->expected);
    Py_XDECREF(matched);
    return matched != NULL;
}

static bool copying_read(Handle *self, PyObject *copy, Copying *copying) {
    *copying = copy == Py_None ? COPY_SMALL : copy == Py_True ? COPY_ALWAYS : COPY_NEVER;
    if (copy == Py_None || PyBool_Check(copy))
        return true;
    PyObject *checked = PyObject_CallMethod(self->callbacks, "copy", "(O)", copy);
    *copying = checked == Py_True ? COPY_ALWAYS : COPY_NEVER;
    Py_XDECREF(checked);
    return checked != NULL;
}

static void forget_miss(Segment *s, i64 key) {
    Peer *peer = peer_of(s, s->me);
    if (peer->has_missed && peer->missed_key == key)
        peer->has_missed = 0;
}

/* Takes over `arrays`. */
static PyObject *shaped(Handle *self, const Request *request, const Record *r, PyObject *arrays) {
    PyObject *values = arrays;
    if (request->indices == Py_None && !request->as_tuple)
        values = structured(self, arrays, self->components ? self->structure == AS_ARRAY : r->flags & RECORD_SINGLE);
    return values && request->with_key ? Py_BuildValue("LN", (long long)r->key, values) : values;
}

static void after_taking(Handle *self, const Read *read) {
    forget_miss(&self->s, read->record->key);
    if (!read->removed && !self->receipts && lock_soon(self, SHORT_PATIENCE)) {
        keyed_compact(&self->s, read->record->key);
        lock_release(&self->s);
    }
}

/* Another thread, or Python that runs inside this call, can end the subscription between two critical sections. */
static Status read_subscribed(Segment *s, Call *call, void *argument) {
    Read *read = argument;
    Request *request = read->reader;
    Status status = subscription_state(request->subscription);
    if (status)
        return status;
    read->subscription = request->subscription->ticket;
    status = read_next(s, call, read);
    request->wait->want = read->want;
    if (status == ST_END || status == ST_LOST)
        request->subscription->missed += read->skipped;
    request->is_latest = read->subscription->flags & WANT_LATEST;
    return status;
}

/* Takes over the element of a read that was no peek. If it is NULL, what was taken is put back. */
static PyObject *conclude(Handle *self, const Request *request, Read *read, Hold *view, PyObject *element) {
    if (request->terms && request->with_key)
        forget_miss(&self->s, read->record->key);
    if (request->terms) /* without a view, releasing the ticket puts it back */
        return view ? lease_open(view, read, element, request->terms) : NULL;
    if (element && self->receipts && !request->subscription && !receipt_keep(view, read))
        Py_CLEAR(element);
    if (!element)
        call_undo_read(self, request->wait, read, request->subscription);
    else if (request->subscription)
        request->subscription->missed += read->skipped;
    else
        after_taking(self, read);
    return element;
}

static bool is_one_copied_array(const Handle *self, const Request *request, const Read *read) {
    return self->structure == AS_ARRAY && request->operation == read_take && !read->hold && !read->refused &&
           !request->as_tuple && !request->with_key;
}

/* What the caller gets, or for an element that was refused its arrays. */
static PyObject *deliver(Handle *self, const Request *request, Read *read, Copying copying) {
    const Wait *w = request->wait;
    if (is_one_copied_array(self, request, read)) /* the commonest case needs no tuple */
        return conclude(self, request, read, NULL, field_copy(self, read->record, field_first(&self->s, read->record)));
    Hold *view = read->hold ? hold_view(self, read->hold) : NULL;
    if (view)
        view->is_shared = read->is_shared;
    PyObject *result = view || !read->hold ? arrays_of(self, read, view, copying) : NULL;
    if (!read->refused)
        result = shaped(self, request, read->record, result);
    if (!read->refused && request->operation != read_peek)
        result = conclude(self, request, read, view, result);
    if (!view && read->hold && w->owner == self->s.me)
        let_go(self, read->hold);
    Py_XDECREF(view);
    return result;
}

static PyObject *read_one(Handle *self, Request *request, PyObject *patience) {
    Wait own, *w = call_begin_read(self, &own, patience);
    if (!w)
        return NULL;
    _Alignas(LINE) char buffer[SMALL_RECORD];
    u64 mask[MASK_WORDS];
    Copying copying;
    bool is_peek = request->operation == read_peek;
    BLANK Read blank = {.want.elements = 1, .accept = accept_record};
    Read read = blank;
    read.want.kind = request->waits_as;
    read.want.flags = is_peek ? WANT_PEEK : 0;
    read.selection.mask = mask;
    read.reader = request;
    read.is_lease = request->terms;
    request->handle = self;
    request->wait = w;
    if (!copying_read(self, request->copy, &copying) || (request->waits_as == TICKET_WATCHER && request->chosen &&
                                                         !key_read(self, request->chosen, &read.want.key_or_position)))
        return call_end(self, w, ST_RAISED, NULL);
    /* A lease and a receipt keep the record, and some components of a key can be put back only into their own. */
    bool needs_record = copying == COPY_NEVER || request->terms || self->receipts || request->indices != Py_None;
    read.buffer = needs_record ? NULL : buffer;
    mask_read(self, request->indices, mask);
    w->want = read.want;

    Shortcut *shortcut = request->operation != read_take ? NULL
                         : read.buffer                   ? fast_path_get
                         : read.is_lease                 ? fast_path_lease
                                                         : NULL;
    PyObject *result;
    do {
        bool is_done = shortcut && call_on_fast_path(self, w, shortcut, &read);
        Status status = is_done ? ST_OK : call_drive(self, w, request->operation, &read);
        if (status == ST_END)
            segment_mark(&self->s, request->is_latest ? MARK_READ : MARK_READ | MARK_END_TOLD);
        if (status)
            return call_end(self, w, status, NULL);
        uint32_t record_flags = read.record->flags; /* deliver may let the record go */
        result = deliver(self, request, &read, copying);
        if (result && read.refused && !explain_refusal(self, request, result, record_flags))
            result = NULL;
    } while (result && read.refused);
    if (result && !read.removed && !is_peek)
        segment_mark(&self->s, MARK_READ);
    return call_end(self, w, ST_OK, result);
}

static Request taking_next(PyObject *copy) {
    return (Request){read_take, TICKET_READER, .copy = copy, .indices = Py_None, .expected = Py_None};
}

static Request peeking_at(PyObject *chosen, PyObject *copy) {
    return (Request){read_peek, TICKET_WATCHER, chosen, copy, .indices = Py_None, .expected = Py_None};
}

/* (copy, patience) */
METHOD(get) {
    Request request = taking_next(args[0]);
    return read_one(self, &request, args[1]);
}

/* (copy, patience, the terms) */
METHOD(lease) {
    Request request = taking_next(args[0]);
    request.terms = args + 2;
    return require_format_2(self, "lease()") ? read_one(self, &request, args[1]) : NULL;
}

/* (subscription, copy, patience) */
METHOD(get_next) {
    Request request = peeking_at(NULL, args[1]);
    request.operation = read_subscribed;
    request.subscription = (Hold *)args[0];
    return read_one(self, &request, args[2]);
}

/* (position, copy, patience) */
METHOD(peek) {
    Request request = peeking_at(args[0], args[1]);
    return read_one(self, &request, args[2]);
}

/* (expected, patience) */
METHOD(get_expected) {
    Request request = taking_next(Py_None);
    request.expected = args[0];
    request.as_tuple = true;
    return read_one(self, &request, args[1]);
}

/* (position, expected, patience) */
METHOD(peek_expected) {
    Request request = peeking_at(args[0], Py_True);
    request.expected = args[1];
    request.as_tuple = true;
    return read_one(self, &request, args[2]);
}

/* (key or None, indices, copy, patience) -> (key, values) */
METHOD(get_key) {
    Request request = taking_next(args[2]);
    request.waits_as = args[0] == Py_None ? TICKET_READER : TICKET_WATCHER;
    request.chosen = args[0];
    request.indices = args[1];
    request.with_key = true;
    return read_one(self, &request, args[3]);
}

/* (key or None, copy, patience, the terms) -> a lease of (key, values) */
METHOD(lease_key) {
    Request request = taking_next(args[1]);
    request.waits_as = args[0] == Py_None ? TICKET_READER : TICKET_WATCHER;
    request.chosen = args[0];
    request.with_key = true;
    request.terms = args + 3;
    return require_format_2(self, "lease()") ? read_one(self, &request, args[2]) : NULL;
}

/* (key, indices, copy, patience) */
METHOD(peek_key) {
    Request request = peeking_at(args[0], args[2]);
    request.indices = args[1];
    return read_one(self, &request, args[3]);
}
