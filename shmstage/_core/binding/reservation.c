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

/* (key, sources, patience) -> (reservation, arrays) */
METHOD(reserve) {
    Wait own, *w = call_begin(self, &own, args[2]);
    if (!w)
        return NULL;
    Element e;
    Insert in = {.arrival.mask = e.mask, .elements_left = 1};
    Hold *reservation = hold_new(self, &ReservationType);
    Status status = ST_RAISED;
    if (reservation && key_read(self, args[0], &in.arrival.key) && element_adopt(&e, self, args[1])) {
        status = reserve_element(self, w, &e, &in);
        element_clear(&e);
    }
    PyObject *result = NULL;
    if (!status) {
        reservation->ticket = in.reservation;
        reservation->record = AT(&self->s, in.reservation->record);
        reservation->is_open = true;
        result = Py_BuildValue("ON", reservation, reserved_arrays(reservation));
    }
    Py_XDECREF(reservation);
    return call_end(self, w, status, result);
}

static PyObject *publish(Hold *reservation, PyObject *patience) {
    if (!reservation->is_open)
        Py_RETURN_NONE;
    u64 mask[MASK_WORDS];
    mask_read(reservation->handle, Py_None, mask);
    Insert in = {.arrival = {reservation->record->key, mask, reservation->record->cost},
                 .reservation = reservation->ticket,
                 .keeps_view = true};
    PyObject *result = call_simply(reservation->handle, patience, publish_own, &in);
    if (result)
        reservation->is_open = reservation->is_writable = false;
    return result;
}

static PyObject *abort_reservation(Hold *reservation, PyObject *unused) {
    Handle *self = reservation->handle;
    if (reservation->is_open) {
        reservation->is_open = reservation->is_writable = false;
        ticket_decide(&self->s, reservation->ticket, FATE_ABORTED);
        if (visit_if_free(self)) /* which acts on that fate */
            lock_release(&self->s);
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
