/* `_core.Producer`: a producing() block. One that is dropped unfinished, or dies, counts as lost. */
#include "binding.h"

static Status begin(Segment *s, Call *call, void *producer) { return producer_begin(s, &((Hold *)producer)->ticket); }

METHOD(begin_producing) {
    if (self->state)
        return raise_status(self, self->state, NULL);
    Hold *producer = hold_new(self, &ProducerType);
    if (!producer)
        return NULL;
    peer_sweep(&self->s); /* so that it takes the place of a producer that has only just died */
    PyObject *done = call_simply(self, Py_None, begin, producer);
    if (!done)
        Py_CLEAR(producer);
    Py_XDECREF(done);
    return (PyObject *)producer;
}

typedef struct {
    Hold *producer;
    PyObject *traceback; /* bytes, or None if it has ended well */
} Ending;

static Status end(Segment *s, Call *call, void *argument) {
    Ending *ending = argument;
    Ticket *t = ending->producer->ticket;
    if (t && ending->traceback == Py_None)
        producer_finish(s, t);
    else if (t)
        producer_fail(s, t, PyBytes_AS_STRING(ending->traceback), (u64)PyBytes_GET_SIZE(ending->traceback));
    ending->producer->ticket = NULL;
    return ST_OK;
}

static PyObject *finish(Hold *producer, PyObject *traceback) {
    Wait w = {.timeout = FOREVER, .outlasts_detach = true};
    if (producer->ticket && visit(producer->handle, &w, end, &(Ending){producer, traceback}) == ST_RAISED)
        return NULL;
    Py_RETURN_NONE;
}

PyTypeObject ProducerType = {
    HOLD_TYPE("Producer"),
    .tp_methods = (PyMethodDef[]){{"finish", (PyCFunction)finish, METH_O, NULL}, {0}},
};
