/* `_core.Party`: a producing() or consuming() block. One that is dropped unfinished, or dies, counts as lost. */
#include "binding.h"

static Status begin_producer(Segment *s, Call *call, void *party) {
    return party_begin(s, TICKET_PRODUCER, &((Hold *)party)->ticket);
}

static Status begin_consumer(Segment *s, Call *call, void *party) {
    return party_begin(s, TICKET_CONSUMER, &((Hold *)party)->ticket);
}

static PyObject *begin(Handle *self, PyObject *patience, Operation *operation) {
    if (self->state)
        return raise_status(self, self->state, NULL);
    Hold *party = hold_new(self, &PartyType);
    if (!party)
        return NULL;
    peer_sweep(&self->s); /* so that it takes the place of one that has only just died */
    PyObject *done = call_simply(self, patience, operation, party);
    if (!done)
        Py_CLEAR(party);
    Py_XDECREF(done);
    return (PyObject *)party;
}

/* Each takes (patience). */
METHOD(begin_producing) { return begin(self, args[0], begin_producer); }

METHOD(begin_consuming) { return require_format_2(self, "consuming()") ? begin(self, args[0], begin_consumer) : NULL; }

typedef struct {
    Hold *party;
    PyObject *traceback; /* bytes, or None if it has ended well */
} Ending;

static Status end(Segment *s, Call *call, void *argument) {
    Ending *ending = argument;
    Ticket *t = ending->party->ticket;
    if (t && ending->traceback == Py_None)
        party_end(s, t, NULL, 0);
    else if (t)
        party_end(s, t, PyBytes_AS_STRING(ending->traceback), (u64)PyBytes_GET_SIZE(ending->traceback));
    ending->party->ticket = NULL;
    return ST_OK;
}

static PyObject *finish(Hold *party, PyObject *traceback) {
    Wait w = {.timeout = FOREVER, .outlasts_detach = true};
    if (party->ticket && party->ticket->kind == TICKET_CONSUMER)
        peer_sweep(&party->handle->s); /* so that one which died earlier is not taken for the last */
    if (party->ticket && visit(party->handle, &w, end, &(Ending){party, traceback}) == ST_RAISED)
        return NULL;
    Py_RETURN_NONE;
}

PyTypeObject PartyType = {
    HOLD_TYPE("Party"),
    .tp_methods = (PyMethodDef[]){{"finish", (PyCFunction)finish, METH_O, NULL}, {0}},
};
