/* `_core.Reservation`: a record that its writer fills in place, through arrays that have this object as their base. */
#include "binding.h"

static PyObject *reserved_arrays(Hold *reservation) {
    Record *r = reservation->record;
    PyObject *arrays = PyTuple_New(r->fields);
    Field *f;
    FOR_FIELDS(&reservation->handle->s, f, r) {
        PyObject *array = arrays ? field_view(reservation, r, f) : NULL;
        if (array)
            PyTuple_SET_ITEM(arrays, f->index, array);
        else
            Py_CLEAR(arrays);
    }
    return arrays;
}

static Status open_reservation(Hold *reservation, Wait *w, Element *e, i64 key) {
    Handle *self = reservation->handle;
    Insert in = {.arrival = {key, e->mask}, .elements_left = 1};
    Status status = reserve_element(self, w, e, &in);
    if (!status) {
        reservation->ticket = in.reservation;
        reservation->record = AT(&self->s, in.reservation->record);
        reservation->is_open = true;
    }
    return status;
}

/* (key, sources, patience) -> (reservation, arrays) */
METHOD(reserve) {
    Wait own, *w = call_begin(self, &own, args[2]);
    if (!w)
        return NULL;
    Element e;
    i64 key;
    Hold *reservation = hold_new(self, &ReservationType);
    Status status = ST_RAISED;
    if (reservation && key_read(self, args[0], &key) && element_adopt(&e, self, args[1])) {
        status = open_reservation(reservation, w, &e, key);
        element_clear(&e);
    }
    PyObject *result = status ? NULL : Py_BuildValue("ON", reservation, reserved_arrays(reservation));
    Py_XDECREF(reservation);
    return call_end(self, w, status, result);
}

/* (values, patience) -> a reservation that holds them, in a ring */
METHOD(reserve_filled) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Element e;
    Hold *reservation = hold_new(self, &ReservationType);
    Status status = ST_RAISED;
    if (reservation && element_read(&e, self, args[0], Py_None, false)) {
        if (!(status = open_reservation(reservation, w, &e, 0)))
            status = write_large(reservation->record, &e);
        element_clear(&e);
    }
    if (status)
        Py_CLEAR(reservation);
    return call_end(self, w, status, (PyObject *)reservation);
}

static PyObject *publish(Hold *reservation, PyObject *patience) {
    Handle *self = reservation->handle;
    if (!reservation->is_open)
        Py_RETURN_NONE;
    u64 owner = self->s.me, mask[MASK_WORDS];
    mask_read(self, Py_None, mask);
    Insert in = {.arrival = {reservation->record->key, mask, reservation->record->cost},
                 .reservation = reservation->ticket,
                 .keeps_view = true};
    Wait own, *w = call_begin(self, &own, patience);
    if (!w)
        return NULL;
    w->owner = owner;
    w->is_bound = true;
    Status status = call_drive(self, w, publish_own, &in);
    if (!status)
        reservation->is_open = reservation->is_writable = false;
    return call_end(self, w, status, status ? NULL : Py_NewRef(Py_None));
}

static PyObject *abort_reservation(Hold *reservation, PyObject *unused) {
    Handle *self = reservation->handle;
    if (!reservation->is_open)
        Py_RETURN_NONE;
    reservation->is_open = reservation->is_writable = false;
    if (visit_if_free(self)) {
        if (reservation->ticket->kind == TICKET_RESERVATION)
            reservation_refund(&self->s, reservation->ticket);
        lock_release(&self->s);
    } else {
        ticket_decide(&self->s, reservation->ticket, FATE_ABORTED);
    }
    Py_RETURN_NONE;
}

PyTypeObject ReservationType = {
    HOLD_TYPE("Reservation"),
    .tp_as_buffer = &hold_buffer,
    .tp_methods = (PyMethodDef[]){{"publish", (PyCFunction)publish, METH_O, NULL},
                                  {"abort", (PyCFunction)abort_reservation, METH_NOARGS, NULL},
                                  {0}},
};
