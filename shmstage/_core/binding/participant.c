/* `_core.Participant`: a producing() or consuming() block. One that is dropped unfinished, or dies, counts as lost. */
#include "binding.h"

static Status begin_producer(Segment *s, Call *call, void *participant) {
    return participant_begin(s, TICKET_PRODUCER, &((Hold *)participant)->ticket);
}

static Status begin_consumer(Segment *s, Call *call, void *participant) {
    return participant_begin(s, TICKET_CONSUMER, &((Hold *)participant)->ticket);
}

static PyObject *begin(Handle *self, PyObject *patience, Operation *operation) {
    if (self->state)
        return raise_status(self, self->state, NULL);
    Hold *participant = hold_new(self, &ParticipantType);
    if (!participant)
        return NULL;
    peer_sweep(&self->s); /* so that it takes the place of one that has only just died */
    PyObject *done = call_simply(self, patience, operation, participant);
    if (!done)
        Py_CLEAR(participant);
    Py_XDECREF(done);
    return (PyObject *)participant;
}

/* Each takes (patience). */
METHOD(begin_producing) { return begin(self, args[0], begin_producer); }

METHOD(begin_consuming) { return require_format_2(self, "consuming()") ? begin(self, args[0], begin_consumer) : NULL; }

typedef struct {
    Hold *participant;
    PyObject *traceback; /* bytes, or None if it has ended well */
} Ending;

static Status end(Segment *s, Call *call, void *argument) {
    Ending *ending = argument;
    Ticket *t = ending->participant->ticket;
    if (t && ending->traceback == Py_None)
        participant_end(s, t, NULL, 0);
    else if (t)
        participant_end(s, t, PyBytes_AS_STRING(ending->traceback), (u64)PyBytes_GET_SIZE(ending->traceback));
    ending->participant->ticket = NULL;
    return ST_OK;
}

static PyObject *finish(Hold *participant, PyObject *traceback) {
    Wait w = {.timeout = FOREVER, .outlasts_detach = true};
    if (participant->ticket && participant->ticket->kind == TICKET_CONSUMER)
        peer_sweep(&participant->handle->s); /* so that one which died earlier is not taken for the last */
    if (participant->ticket && run_locked(participant->handle, &w, end, &(Ending){participant, traceback}) == ST_RAISED)
        return NULL;
    Py_RETURN_NONE;
}

PyTypeObject ParticipantType = {
    HOLD_TYPE("Participant"),
    .tp_methods = (PyMethodDef[]){{"finish", (PyCFunction)finish, METH_O, NULL}, {0}},
};
