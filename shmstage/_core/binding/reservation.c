/* `_core.Reservation`: a record that its writer fills in place, through arrays that have this object as their base.
 *
 * The record starts as zeros, and the arrays point into a mapping of their own. Its first page is private, and so is
 * all of a small one. That tells zeros which were written from a record which nobody wrote to. Publishing copies the
 * private pages in, and makes the others private too, so nothing that the writer keeps can change the element. */
#include "binding.h"

#define ALL_PRIVATE_BYTES (48 * KIB) /* copying so many pages costs less than remapping them */

typedef struct {
    Hold hold;
    char *pages;        /* that its arrays point into. NULL if those point into the handle's own mapping. */
    u64 offset, length; /* of those pages, in the segment */
    u64 private_length; /* writes to the rest go straight to the record */
    u64 start, end;     /* of the payloads, in the segment */
    bool is_connected;  /* what is written to its arrays is still meant for the record */
    bool is_moved;      /* its shared pages came out of the handle's own mapping */
    bool is_allocated;  /* no mapping could be made, so `pages` is ordinary memory */
} Reservation;

static Reservation *reservation_new(Handle *self) {
    Reservation *reservation = (Reservation *)hold_new(self, &ReservationType);
    if (reservation)
        memset(&reservation->pages, 0, sizeof *reservation - offsetof(Reservation, pages));
    return reservation;
}

static void map_shared_pages(Reservation *reservation) {
    Handle *self = reservation->hold.handle;
    char *pages = alias_map_shared_alone(self, reservation->offset, reservation->length, &reservation->is_moved);
    if (!pages || alias_make_private(self, pages, reservation->offset, reservation->private_length))
        reservation->pages = pages;
    else
        alias_unmap_alone(pages, reservation->length);
}

static bool map_pages(Reservation *reservation) {
    Handle *self = reservation->hold.handle;
    reservation->offset = reservation->start & ~(os_page() - 1);
    reservation->length = round_up(MAX(reservation->end, reservation->start + 1), os_page()) - reservation->offset;
    reservation->private_length = reservation->length <= ALL_PRIVATE_BYTES ? reservation->length : os_page();
    if (reservation->private_length == reservation->length)
        reservation->pages = alias_map_private_alone(self, reservation->offset, reservation->length);
    else
        map_shared_pages(reservation);
    if ((reservation->is_allocated = !reservation->pages)) {
        if (!(reservation->pages = aligned_alloc(os_page(), reservation->length)))
            return PyErr_NoMemory();
        memset(reservation->pages, 0, reservation->private_length = reservation->length);
    }
    reservation->is_connected = true;
    return true;
}

static bool guard(Reservation *reservation) {
    const Segment *s = &reservation->hold.handle->s;
    const Record *r = reservation->hold.record;
    Field *f;
    reservation->start = OFFSET(s, field_payload(r, field_first(s, r)));
    FOR_FIELDS(s, f, r)
        reservation->end = OFFSET(s, field_payload(r, f)) + f->nbytes;
    u64 nbytes = reservation->end - reservation->start;
    PyThreadState *thread = nbytes >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    memset(AT(s, reservation->start), 0, nbytes);
    if (thread)
        PyEval_RestoreThread(thread);
    return map_pages(reservation);
}

/* Where an offset of the segment lies for the writer. */
static char *as_seen(const Reservation *reservation, u64 offset) {
    return reservation->pages ? reservation->pages + (offset - reservation->offset)
                              : AT(&reservation->hold.handle->s, offset);
}

static u64 private_end(const Reservation *reservation) {
    return MIN(reservation->offset + reservation->private_length, reservation->end);
}

/* Fails if the system refuses to make its pages private. */
static bool disconnect(Reservation *reservation) {
    Handle *self = reservation->hold.handle;
    u64 offset = reservation->offset + reservation->private_length;
    u64 length = reservation->length - reservation->private_length;
    if (reservation->is_connected && length) {
        if (reservation->is_moved)
            alias_move_back(self, as_seen(reservation, offset), offset, length);
        reservation->is_moved = false;
        if (!alias_make_private(self, as_seen(reservation, offset), offset, length))
            return false;
    }
    reservation->is_connected = false;
    return true;
}

void reservations_disconnect(Handle *self) {
    for (Hold *hold = self->holds; hold; hold = hold->next)
        if (Py_IS_TYPE(hold, &ReservationType))
            disconnect((Reservation *)hold);
}

/* A private page that was never written to still shows the record, so it follows a store that is made there. */
static bool has_copied_a_page(const Reservation *reservation) {
    for (u64 at = reservation->start; at < private_end(reservation); at = round_up(at + 1, os_page())) {
        volatile char *stored = AT(&reservation->hold.handle->s, at), *seen = as_seen(reservation, at);
        *stored = 1;
        atomic_thread_fence(memory_order_seq_cst);
        bool is_copied = *seen != 1;
        *stored = 0;
        if (is_copied)
            return true;
    }
    return false;
}

static PyObject *is_unwritten(Reservation *reservation, PyObject *unused) {
    const char *payloads = as_seen(reservation, reservation->start);
    u64 nbytes = reservation->end - reservation->start;
    return PyBool_FromLong(reservation->is_connected && nbytes && !*payloads &&
                           !memcmp(payloads, payloads + 1, nbytes - 1) && !has_copied_a_page(reservation));
}

static PyObject *reserved_arrays(Reservation *reservation) {
    Handle *self = reservation->hold.handle;
    Record *r = reservation->hold.record;
    PyObject *arrays = PyTuple_New(r->fields);
    Field *f;
    FOR_FIELDS(&self->s, f, r) {
        char *data = as_seen(reservation, OFFSET(&self->s, field_payload(r, f)));
        PyObject *array = arrays ? field_at(self, f, data, (PyObject *)reservation) : NULL;
        if (array)
            PyTuple_SET_ITEM(arrays, f->index, array);
        else
            Py_CLEAR(arrays);
    }
    return arrays;
}

static Status open_reservation(Hold *reservation, Wait *w, Element *e, i64 key, bool replaces) {
    Handle *self = reservation->handle;
    Insert in = {.arrival = {key, e->mask, .replaces = replaces}, .elements_left = 1};
    Status status = reserve_element(self, w, e, &in);
    if (!status) {
        reservation->ticket = in.reservation;
        reservation->record = AT(&self->s, in.reservation->record);
        reservation->is_open = true;
    }
    return status;
}

static PyObject *reserve(Handle *self, PyObject *const *args, bool is_guarded, bool replaces) {
    Wait own, *w = call_begin(self, &own, args[2]);
    if (!w)
        return NULL;
    Element e;
    i64 key;
    Reservation *reservation = reservation_new(self);
    Status status = ST_RAISED;
    if (reservation && key_read(self, args[0], &key) && element_adopt(&e, self, args[1])) {
        status = open_reservation(&reservation->hold, w, &e, key, replaces);
        if (!status && is_guarded && !guard(reservation))
            status = ST_RAISED;
        element_clear(&e);
    }
    PyObject *result = status ? NULL : Py_BuildValue("ON", reservation, reserved_arrays(reservation));
    Py_XDECREF(reservation);
    return call_end(self, w, status, result);
}

/* (key, sources, patience) -> (reservation, arrays) */
METHOD(reserve) { return reserve(self, args, true, false); }
METHOD(reserve_replacing) { return reserve(self, args, true, true); }

/* The same for our own code, which writes every byte and keeps no array. Those point straight into the record. */
METHOD(reserve_unguarded) { return reserve(self, args, false, false); }

/* (values, patience) -> a reservation that holds them, in a ring */
METHOD(reserve_filled) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Element e;
    Hold *reservation = (Hold *)reservation_new(self);
    Status status = ST_RAISED;
    if (reservation && element_read(&e, self, args[0], Py_None, false)) {
        if (!(status = open_reservation(reservation, w, &e, 0, false)))
            status = write_large(reservation->record, &e);
        element_clear(&e);
    }
    if (status)
        Py_CLEAR(reservation);
    return call_end(self, w, status, (PyObject *)reservation);
}

/* It does nothing the second time, as when an asyncio call tries again. */
static bool copy_in(Reservation *reservation) {
    if (!reservation->is_connected)
        return true;
    if (!disconnect(reservation))
        return PyErr_NoMemory();
    memcpy(AT(&reservation->hold.handle->s, reservation->start), as_seen(reservation, reservation->start),
           private_end(reservation) - reservation->start);
    return true;
}

static PyObject *publish(Hold *reservation, PyObject *patience) {
    Handle *self = reservation->handle;
    if (!reservation->is_open)
        Py_RETURN_NONE;
    if (!copy_in((Reservation *)reservation))
        return NULL;
    u64 owner = self->s.me, mask[MASK_WORDS];
    mask_read(self, Py_None, mask);
    Insert in = {.arrival = {.key = reservation->record->key, .mask = mask, .cost = reservation->record->cost},
                 .reservation = reservation->ticket,
                 .keeps = ((Reservation *)reservation)->pages ? TICKET_PEEK : TICKET_VIEW};
    Wait own, *w = call_begin(self, &own, patience);
    if (!w)
        return NULL;
    w->owner = owner;
    w->is_bound = true;
    Status status = call_drive(self, w, publish_own, &in);
    if (!status)
        reservation->is_open = false;
    return call_end(self, w, status, status ? NULL : Py_NewRef(Py_None));
}

static PyObject *abort_reservation(Hold *reservation, PyObject *unused) {
    Handle *self = reservation->handle;
    if (!reservation->is_open)
        Py_RETURN_NONE;
    reservation->is_open = false;
    disconnect((Reservation *)reservation);
    if (lock_if_free(self)) {
        if (reservation->ticket->kind == TICKET_RESERVATION)
            reservation_refund(&self->s, reservation->ticket);
        lock_release(&self->s);
    } else {
        ticket_decide(&self->s, reservation->ticket, OUTCOME_ABORTED);
    }
    Py_RETURN_NONE;
}

static void dealloc(Reservation *reservation) {
    if (reservation->is_allocated)
        free(reservation->pages);
    else if (reservation->pages)
        alias_unmap_alone(reservation->pages, reservation->length);
    hold_dealloc((PyObject *)reservation);
}

PyTypeObject ReservationType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Reservation",
    .tp_basicsize = sizeof(Reservation),
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &writable_buffer,
    .tp_methods = (PyMethodDef[]){{"publish", (PyCFunction)publish, METH_O, NULL},
                                  {"is_unwritten", (PyCFunction)is_unwritten, METH_NOARGS, NULL},
                                  {"abort", (PyCFunction)abort_reservation, METH_NOARGS, NULL},
                                  {0}},
};
